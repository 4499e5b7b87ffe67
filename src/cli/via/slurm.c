/* The Slurm backend of `--via`, which runs srun. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/via/backend.h"
#include "job/environment.h"

/* In an allocation a step gets the job's GPUs. */
static bool has_chosen_gpus(const ob_plan *plan)
{
    static const char *const variables[] = {"SLURM_JOB_ID",       "SLURM_JOBID",         "SLURM_GPUS",
                                            "SLURM_GRES",         "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_SOCKET",
                                            "SLURM_GPUS_PER_TASK"};
    static const char *const options[] = {"-G", "--gpus", "--gres=", "--tres-per-task", "--jobid"};
    bool has = false;
    for (size_t i = 0; i < OB_COUNT(variables); i++)
        has |= ob_environment_get(variables[i]) != NULL;
    for (size_t word = 0; word < plan->options.count; word++) {
        has |= strcmp(plan->options.list[word], "--gres") == 0;
        for (size_t i = 0; i < OB_COUNT(options); i++)
            has |= strncmp(plan->options.list[word], options[i], strlen(options[i])) == 0;
    }
    return has;
}

/* srun keeps the last value of each option. */
static void make_command(const ob_plan *plan, const char *script, bool is_redial, ob_words *command)
{
    (void)is_redial;
    OB_WORDS_ADD(command, "srun", "--job-name=outboard");
    if (plan->gpus > 0 && (ob_flags.via_gpus != NULL || !has_chosen_gpus(plan)))
        ob_words_format(command, "--gpus=%u", plan->gpus);
    OB_WORDS_JOIN(command, &plan->options);
    OB_WORDS_ADD(command, "--nodes=1", "--ntasks=1", "--unbuffered", "/bin/sh", "-c", script);
}

/* srun reads options from variables too. These are meant for the user's own steps, or were left by one that we run in.
 * Those that choose resources, a place or an account stay, and our own options beat the counts of nodes and tasks. */
static void tidy_environment(void)
{
    // clang-format off
    static const char *const disturbing[] = {
        /* They take the step's stdio away, or write into it. */
        "SLURM_LABELIO", "SLURM_STDINMODE", "SLURM_STDOUTMODE", "SLURM_STDERRMODE",
        "SRUN_INPUT", "SRUN_OUTPUT", "SRUN_ERROR",
        /* They change what the command means, or leave it without HOME and PATH. */
        "SLURM_SRUN_MULTI", "SLURM_BCAST", "SLURM_SEND_LIBS", "SLURM_EXPORT_ENV", "SRUN_EXPORT_ENV",
        /* They lay out several tasks. */
        "SLURM_NTASKS_PER_NODE", "SLURM_NTASKS_PER_GPU", "SLURM_NTASKS_PER_TRES", "SLURM_NTASKS_PER_CORE",
        "SLURM_NTASKS_PER_SOCKET", "SLURM_DISTRIBUTION", "SLURM_DIST_PLANESIZE", "SLURM_HOSTFILE",
        "SLURM_CPU_BIND", "SLURM_MEM_BIND",
        /* It warns a program of its time limit, and would end the server early. */
        "SLURM_SIGNAL",
    };
    // clang-format on
    for (size_t i = 0; i < OB_COUNT(disturbing); i++)
        unsetenv(disturbing[i]);
}

/* srun takes any unambiguous start of a long option, and several short ones in a word. */
static bool takes_stdio(const char *word)
{
    static const struct {
        const char *name;
        size_t shortest;
    } options[] = {{"--label", 4}, {"--output", 4}, {"--input", 5}, {"--pty", 4}, {"--multi-prog", 4}};
    size_t length = strcspn(word, "=");
    for (size_t i = 0; i < OB_COUNT(options); i++) {
        if (length >= options[i].shortest && strncmp(word, options[i].name, length) == 0)
            return true;
    }
    if (word[0] != '-')
        return false;
    char after_switches = word[1 + strspn(word + 1, "EHOQXZsuv")];
    return after_switches == 'l' || after_switches == 'o' || after_switches == 'i';
}

static ob_status make_plan(ob_plan *plan, const char *rest, ob_error *error)
{
    if (rest != NULL)
        return ob_error_set(error, OB_INVALID, "--via takes no host for Slurm; write slurm, where srun is at hand");
    for (size_t i = 0; i < plan->options.count; i++) {
        if (takes_stdio(plan->options.list[i]))
            return ob_error_set(error, OB_INVALID,
                                "--via-options has %.100s, but Outboard needs the job's stdio and command; drop it",
                                plan->options.list[i]);
    }
    snprintf(plan->place, sizeof plan->place, "the Slurm node");
    plan->wants_direct = ob_flags.via_tunnel == NULL;
    return OB_OK;
}

const ob_backend ob_backend_slurm = {.name = "slurm",
                                     .program = "srun",
                                     .plan = make_plan,
                                     .command = make_command,
                                     .tidy_environment = tidy_environment};
