/* The doctor's checks of the user's programs: whether they would use Outboard at all. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "cli/doctor/findings.h"
#include "cli/via/words.h"
#include "job/environment.h"

/* Importing PyTorch would take seconds. Prints the interpreter, then PyTorch's version and its CUDA's. */
static const char ask_python[] = "import importlib.util as u, os, runpy, sys\n"
                                 "print(sys.executable)\n"
                                 "spec = u.find_spec('torch')\n"
                                 "if spec and spec.origin:\n"
                                 "    v = runpy.run_path(os.path.join(os.path.dirname(spec.origin), 'version.py'))\n"
                                 "    print(v['__version__'], v.get('cuda') or 0)\n";

/* The loader says what it would load, without running the program. `folder` goes first, as under `outboard run`. */
static bool find_libcuda(const char *program, const char *folder, char *path)
{
    static char listing[16 << 10];
    const char *preloaded = ob_environment_get("LD_PRELOAD"), *searched = ob_environment_get("LD_LIBRARY_PATH");
    ob_words command = {0};
    OB_WORDS_ADD(&command, "env", "LD_TRACE_LOADED_OBJECTS=1");
    ob_words_format(&command, "LD_PRELOAD=%s libcuda.so.1", preloaded != NULL ? preloaded : "");
    if (folder != NULL)
        ob_words_format(&command, "LD_LIBRARY_PATH=%s%s%s", folder, searched != NULL ? ":" : "",
                        searched != NULL ? searched : "");
    OB_WORDS_ADD(&command, program, "--version");
    ob_words_run(&command, "", listing, sizeof listing, NULL);
    for (char *rest = listing, *line; (line = strsep(&rest, "\n")) != NULL;) {
        char *start = strchr(line, '/'), *end = strrchr(line, '(');
        if (start == NULL || end == NULL || end < start)
            continue;
        snprintf(path, PATH_MAX, "%.*s", (int)(end - 1 - start), start);
        if (strncmp(strrchr(path, '/'), "/libcuda.so", strlen("/libcuda.so")) == 0)
            return true;
    }
    return false;
}

static bool is_same_file(const char *a, const char *b)
{
    struct stat first, second;
    return stat(a, &first) == 0 && stat(b, &second) == 0 && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}

static void examine_libcuda(const char *program, const char *shim)
{
    char folder[PATH_MAX], under[PATH_MAX], outside[PATH_MAX];
    snprintf(folder, sizeof folder, "%.*s", (int)(strrchr(shim, '/') - shim), shim);
    if (!find_libcuda(program, folder, under))
        ob_finding(OB_GRADE_WARNING, "libcuda", "%s would load none under `outboard run`; use a dynamic glibc build",
                   program);
    else if (!is_same_file(under, shim))
        ob_finding(OB_GRADE_FAILED, "libcuda",
                   "%s would load %s even under `outboard run`, because of LD_PRELOAD or its RPATH; unset the one, or "
                   "move that file away",
                   program, under);
    else
        ob_finding(OB_GRADE_OK, "libcuda", "%s loads %s under `outboard run`, and %s without it", program, under,
                   find_libcuda(program, NULL, outside) ? outside : "none");
}

/* CUDA's runtime runs on any driver of its major version, or a later one. */
static void examine_torch(const char *python, const char *answer, int cuda_version)
{
    char version[64], cuda[16];
    if (answer == NULL || sscanf(answer, "%63s %15s", version, cuda) != 2) {
        ob_finding(OB_GRADE_NOTE, "pytorch", "%s has none; if your program uses another Python, give --python", python);
        return;
    }
    long major = strtol(cuda, NULL, 10);
    if (major == 0)
        ob_finding(
            OB_GRADE_FAILED, "pytorch",
            "%s was built without CUDA, so it will stay on the CPU; install a CUDA build, which needs no GPU here",
            version);
    else if (cuda_version != 0 && major > cuda_version / 1000)
        ob_finding(OB_GRADE_FAILED, "pytorch",
                   "%s needs CUDA %ld, but the server's driver has %d; install a build for that, or upgrade the driver",
                   version, major, cuda_version / 1000);
    else
        ob_finding(OB_GRADE_OK, "pytorch", "%s, built for CUDA %s", version, cuda);
}

static ob_status ask(const char *python, char *answer, size_t capacity, ob_error *error)
{
    ob_words command = {0};
    OB_WORDS_ADD(&command, python, "-c", ask_python);
    return ob_words_run(&command, "", answer, capacity, error);
}

void ob_examine_programs(const char *python, const char *shim, int cuda_version)
{
    char answer[PATH_MAX + 128];
    ob_error error;
    bool has_python = ask(python != NULL ? python : "python", answer, sizeof answer, &error) == OB_OK ||
                      (python == NULL && ask("python3", answer, sizeof answer, &error) == OB_OK);
    char *torch = answer;
    const char *program = has_python ? strsep(&torch, "\n") : "/bin/ls";
    if (shim != NULL)
        examine_libcuda(program, shim);
    if (has_python)
        examine_torch(program, torch, cuda_version);
    else
        ob_finding(python != NULL ? OB_GRADE_FAILED : OB_GRADE_NOTE, "pytorch", "%s", error.message);
}
