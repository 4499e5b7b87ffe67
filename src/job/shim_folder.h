/* Where the client's stand-ins for the driver live. `outboard run` puts them on a program's search paths; a server
 * must keep them off its own. */
#pragma once

/* Relative to the folder above the executable's. */
#define OB_SHIM_FOLDER "/lib/outboard"
#define OB_SHIM_PROGRAM_FOLDER OB_SHIM_FOLDER "/bin"
#define OB_SHIM_PYTHON_FOLDER OB_SHIM_FOLDER "/python"

/* In that folder. It is preloaded, and so stands in for NVIDIA's CUPTI wherever a program finds that. */
#define OB_SHIM_CUPTI "liboutboard_cupti.so"
