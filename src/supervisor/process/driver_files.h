/* Finds the NVIDIA driver's files, for the loader and for the sandbox. `driver` is a path, or a name for the loader to
 * look for. */
#pragma once

/* Adds to this process's search paths, and so to its workers', the folders where a cluster mounts the driver without
 * telling the loader. */
void ob_driver_files_extend_search(const char *driver);

typedef void ob_file_visitor(void *context, const char *path);

/* Names each file that a worker may come to load or run: this program, the driver, NVML, all that they link, the
 * libraries that they open later, and nvidia-smi. Some may be links, missing, or named twice. */
void ob_driver_files_visit(const char *driver, ob_file_visitor *visit, void *context);
