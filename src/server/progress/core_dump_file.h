/* How far the driver has got with a core dump. It writes on a thread of its own, and gives no sign when it is done. */
#pragma once

#include <stdbool.h>

bool ob_core_dump_file_is_begun(int file);

/* Returns once the dump is whole, or with false once it has stopped growing short of that. */
bool ob_core_dump_file_await_end(int file);
