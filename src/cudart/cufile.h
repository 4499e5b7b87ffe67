#pragma once

/* For cuInit: says once what cuFile can do here, if it is the caller. Programs such as PyTorch link it and never use
 * it, and it uses only ordinary driver functions, so nothing else tells that it has been started. */
void ob_cufile_explain_if_caller(void);
