/* Autotuners time short work behind a *delay kernel*, which spins on a word of host memory until the program has queued
 * that work and its events. Changes to host memory overtake commands, which would let the kernel go early and count the
 * worker's calls as the GPU's time. The caller holds the client's lock. */
#pragma once

#include "client/model/stream.h"
#include "protocol/cuda/launch.h"

/* Call after a launch, in a session that has mirrors. */
void ob_delay_kernel_notice(const ob_thread *thread, ob_stream *stream, const ob_launch_shape *shape,
                            const void *parameters, size_t size);

/* Call after recording an event that has a time. Behind a delay kernel, what the program writes next reaches the GPU
 * after the commands so far. May pause. */
void ob_delay_kernel_keep_order(const ob_thread *thread, const ob_stream *stream);
