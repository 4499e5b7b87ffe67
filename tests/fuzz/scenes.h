/* Short CUDA programs that between them get each kind of notice, and replies that the shim reads by hand. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

extern const size_t fuzz_scene_count;

/* Stops at the first call that fails, as a careful program would, and returns whether none did. */
bool fuzz_play_scene(size_t index);
