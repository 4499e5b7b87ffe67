/* Which nvidia-smi command lines only ask. Anything not listed is refused, so a new option is safe by default. */
#pragma once

/* Returns the first of the null-terminated `arguments` that is not allowed, or null if all are. */
const char *ob_smi_first_refused(char *const *arguments);
