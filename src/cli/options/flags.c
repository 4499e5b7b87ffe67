#include "cli/options/flags.h"

#include <string.h>

#include "job/environment.h"
#include "supervisor/bequest.h"

ob_flag_values ob_flags;

/* In the order of `--help`. A flag has a row for each of its meanings. */
static const ob_option options[] = {
    /* Which server, and with which key. */
    {"run,doctor,env", "--server", "HOST[:PORT]", &ob_flags.server,
     "or unix:///PATH, or up to 4 with commas; default: $" OB_ENV_SERVER "; the port defaults to 14833"},
    {"status,kill,move", "--server", "HOST:PORT", &ob_flags.server, "default: this machine"},
    {"store", "--server", "HOST[:PORT],...", &ob_flags.server, "default: $" OB_ENV_STORE ", $" OB_ENV_SERVER},
    {"run,doctor,store,status,kill,move,env", "--key-file", "FILE", &ob_flags.key_file,
     "default: $" OB_ENV_KEY ", $" OB_ENV_KEY_FILE ", ~/.config/outboard/key"},
    {"run", "--standby", "HOST[:PORT]", &ob_flags.standby,
     "where sessions move when their server stops; written as for --server"},
    {"run", "--standby-key-file", "FILE", &ob_flags.standby_key_file,
     "default: $" OB_ENV_STANDBY_KEY ", or else the server's key"},
    {"run,doctor", "--via", "WAY", &ob_flags.via,
     "start a server for this command: ssh://[USER@]HOST[:PORT], slurm or kubernetes"},
    {"run,doctor", "--via-options", "OPTIONS", &ob_flags.via_options, "for ssh, srun or kubectl"},
    {"run,doctor", "--via-serve", "OPTIONS", &ob_flags.via_serve, "for that server, as for `outboard serve`"},
    {"run,doctor", "--via-grace", "TIME", &ob_flags.via_grace,
     "how long it waits for a client that was cut off; default: 24h"},
    {"run,doctor", "--via-port", "PORT", &ob_flags.via_port, "where it listens; default: any free port"},
    {"run,doctor", "--via-tunnel", NULL, &ob_flags.via_tunnel,
     "open no port to the network, and go through ssh or srun"},
    {"run,doctor", "--via-gpus", "COUNT", &ob_flags.via_gpus, "GPUs to ask Slurm or Kubernetes for; default: 1"},
    {"run,doctor", "--via-image", "IMAGE", &ob_flags.via_image, "the pod's image; default: ubuntu:24.04"},
    {"run,doctor", "--via-pod", "FILE", &ob_flags.via_pod, "a patch for the pod, as for `kubectl patch`"},

    /* Running a job. */
    {"run", "--report", "FILE", &ob_flags.report, "write the job's calls, round trips and bytes there, as JSON"},
    {"run", "--stats", NULL, &ob_flags.stats, "end with where the time went, and which calls waited"},
    {"run", "--trace", "FILE", &ob_flags.trace, "write a timeline there, for Perfetto"},
    {"run,env", "--no-progress", NULL, &ob_flags.no_progress, "show no bar for a long transfer"},
    {"run,env", "--track-all-host-memory", NULL, &ob_flags.track_all_host_memory,
     "let kernels reach all pinned memory, however they learn its address"},
    {"run,env", "--strict-sync", NULL, &ob_flags.strict_sync,
     "wait in the synchronize after a pageable upload, and let no call pass an upload"},
    {"run,env", "--relaxed", NULL, &ob_flags.relaxed,
     "wait less often: results stay the same, but errors and timings may show later"},
    {"run,env", "--no-cache", NULL, &ob_flags.no_cache,
     "neither use the server's cache of modules and uploads, nor add to it"},
    {"run,env", "--no-compression", NULL, &ob_flags.no_compression, "send and receive bytes as they are"},
    {"env", "--format", "FORM", &ob_flags.format,
     "sh, fish, env, vscode, jupyter, devcontainer or ldconfig; default: sh"},
    {"env", "--python", "PATH", &ob_flags.python, "the interpreter of a Jupyter kernel; default: Jupyter's own"},
    {"env", "--via", "WAY", &ob_flags.via, "is refused, since such a server lasts for one job"},
    {"doctor", "--python", "PATH", &ob_flags.python, "the interpreter to examine; default: python, or else python3"},

    /* Running a server. */
    {"serve", "--listen", "HOST:PORT,...", &ob_flags.listen,
     "or unix:///PATH; default: every interface, port 14833; port 0: any free one"},
    {"serve", "--port-file", "FILE", &ob_flags.port_file, "write the port there once clients can connect"},
    {"serve", "--key-file", "FILE", &ob_flags.key_file, "made if missing; default: ~/.config/outboard/key"},
    {"serve", "--key-list", "FILE", &ob_flags.key_list,
     "the keys from `outboard key add`; default: the key file's name and .list"},
    {"serve", "--driver", "PATH", &ob_flags.driver, "the CUDA driver to load; default: libcuda.so.1"},
    {"serve", "--cupti", "PATH", &ob_flags.cupti,
     "NVIDIA's libcupti.so, to time kernels for profilers, or none; default: an installed one"},
    {"serve", "--grace", "TIME", &ob_flags.grace, "how long a session that was cut off is held; default: 24h"},
    {"serve", "--park-after", "TIME", &ob_flags.park_after,
     "move an idle session's GPU memory to host memory, or never; default: only a cut one's"},
    {"serve", "--keep-parked", "TIME", &ob_flags.keep_parked,
     "how long a parked session that was cut off is held; default: 24h"},
    {"serve", "--drain-timeout", "TIME", &ob_flags.drain_timeout,
     "how long sessions may run on after SIGTERM; default: 25s"},
    {"serve", "--no-direct-moves", NULL, &ob_flags.no_direct_moves,
     "never connect to a session's standby; its memory then goes through its client"},
    {"serve", "--metrics", "HOST:PORT", &ob_flags.metrics, "serve /metrics and /healthz there, without a key"},
    {"serve", "--log-format", "FORMAT", &ob_flags.log_format, "text or json; default: text"},
    {"serve", "--unconfined", NULL, &ob_flags.unconfined, "let workers read all that this user can"},
    {"serve", "--store-dir", "DIR", &ob_flags.store_dir,
     "save the tensor store there; default: none, so its tensors end with the server"},
    {"serve", "--store-save-within", "TIME", &ob_flags.store_save_within,
     "with --store-dir, the most that a crash loses; default: 5s"},
    {"serve", "--store-limit", "SIZE", &ob_flags.store_limit,
     "the tensor store's memory, as in 64G; default: half of the machine's"},
    {"serve,cache,key revoke", "--cache-dir", "FOLDER", &ob_flags.cache_dir,
     "where modules and uploads are kept; default: ~/.cache/outboard"},
    {"serve", "--cache-limit", "SIZE", &ob_flags.cache_limit, "of each key's cache; default: 32G"},
    {"serve", "--cache-as", "NAME", &ob_flags.cache_as,
     "file the owner's cache under this name, so that it outlasts the key"},
    {"serve", "--no-cache", NULL, &ob_flags.no_cache, "keep nothing between sessions"},
    {"status", "--watch", NULL, &ob_flags.watch, "again every two seconds"},

    /* The link. */
    {"serve,run,doctor,env", "--lanes", "COUNT", &ob_flags.lanes,
     "connections for a session's large copies, up to 16; default: by the number of cores"},
    {"run,doctor,env", "--bind", "LIST", &ob_flags.bind, "local addresses or interfaces to connect from"},
    {"run,doctor,env", "--paths", "LIST", &ob_flags.paths, "further addresses or ports of the same server"},
    {"serve,run,doctor,env", "--socket-buffer", "SIZE", &ob_flags.socket_buffer,
     "as in 8M; default: the kernel adapts it"},
    {"serve,run,env", "--cpus", "LIST", &ob_flags.cpus, "pin the lanes' threads to these cores, as in 0-3,8"},
    {"serve", "--unencrypted", NULL, &ob_flags.unencrypted, "allow rdma:// in --listen, whose links are not encrypted"},
    {"run,doctor,status,kill,move,env", "--unencrypted", NULL, &ob_flags.unencrypted,
     "allow an rdma:// server, whose link is not encrypted"},

    /* Other people's keys. */
    {"key add", "--expires", "WHEN", &ob_flags.expires, "as in 30d or 2030-01-31; default: never"},
    {"key add", "--gpus", "LIST", &ob_flags.gpus, "numbers or UUIDs from `nvidia-smi -L`; default: all"},
    {"key add", "--memory", "SIZE", &ob_flags.memory,
     "GPU memory for all of its sessions together, as in 20GiB; default: unlimited"},
    {"key add", "--sessions", "COUNT", &ob_flags.sessions, "processes that use CUDA at once; default: unlimited"},
    {"key add", "--host-memory", "SIZE", &ob_flags.host_memory,
     "the server's own memory that its sessions take; default: a quarter of it"},
    {"key add", "--store-memory", "SIZE", &ob_flags.store_memory,
     "the tensor store's memory; default: a quarter of --store-limit"},
    {"key revoke", "--store-dir", "DIR", &ob_flags.store_dir, "the server's, to say which snapshots remain there"},
    {"key", "--key-file", "FILE", &ob_flags.key_file, "the server's; default: ~/.config/outboard/key"},
    {"key", "--key-list", "FILE", &ob_flags.key_list, "default: the key file's name and .list"},

    /* The tensor store. */
    {"store", "--space", "NAME", &ob_flags.space, "the set of tensors; default: default"},
    {"store", "--owner", "KEY", &ob_flags.owner, "the name of the key that has shared the space; default: your own"},
    {"store put", "--dtype", "TYPE", &ob_flags.dtype, "of raw bytes, as in float32 or bfloat16"},
    {"store put", "--shape", "LIST", &ob_flags.shape, "of raw bytes, as in 1000,64; default: flat"},
    {"store import", "--prefix", "TEXT", &ob_flags.prefix, "put it before each name"},
    {"store export", "--prefix", "TEXT", &ob_flags.prefix, "only the names that start so, without it"},

    {"doctor,status,key list,cache,store", "--json", NULL, &ob_flags.json, "print the result as JSON"},
    {OB_EVERY_COMMAND, "--settings", "FILE", &ob_flags.settings, "default: ~/.config/outboard/settings"},
};

const char *const ob_variables_without_flag[] = {OB_ENV_KEY,
                                                 OB_ENV_STORE,
                                                 OB_ENV_DEBUG,
                                                 OB_ENV_NO_PAGING,
                                                 OB_ENV_JOB,
                                                 OB_ENV_ONE_JOB,
                                                 OB_ENV_TRACE_SPOOL,
                                                 OB_ENV_LIFELINE,
                                                 OB_ENV_BEQUEST,
                                                 OB_ENV_RESTART_FAILURE,
                                                 OB_ENV_PLACES,
                                                 OB_ENV_STANDBY_KEY,
                                                 NULL};

static bool takes(const char *command, const ob_option *option)
{
    for (size_t i = 0; i < ob_list_length(option->commands); i++) {
        char entry[OB_MAX_SETTING];
        ob_list_pick(option->commands, i, entry);
        size_t length = strlen(entry);
        if (strncmp(entry, command, length) == 0 && (command[length] == '\0' || command[length] == ' '))
            return true;
    }
    return false;
}

const ob_option *ob_option_next(const char *command, const ob_option *previous)
{
    for (const ob_option *each = previous != NULL ? previous + 1 : options; each < options + OB_COUNT(options);
         each++) {
        if (command == NULL || takes(command, each))
            return each;
    }
    return NULL;
}
