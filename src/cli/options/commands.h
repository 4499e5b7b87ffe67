/* The subcommands. Each takes the arguments after its own name, null-terminated, and returns the exit status. */
#pragma once

int ob_command_serve(char **arguments);
int ob_command_restart(char **arguments);
int ob_command_run(char **arguments);
int ob_command_env(char **arguments);
int ob_command_doctor(char **arguments);
int ob_command_store(char **arguments);
int ob_command_demo(char **arguments);
int ob_command_key(char **arguments);
int ob_command_status(char **arguments);
int ob_command_kill(char **arguments);
int ob_command_move(char **arguments);
int ob_command_cache(char **arguments);

/* Not for people: the supervisor, `--via` and the supplied `nvidia-smi` script call these. */
int ob_command_worker(char **arguments);
int ob_command_rehearse(char **arguments);
int ob_command_host(char **arguments);
int ob_command_nvidia_smi(char **arguments);
