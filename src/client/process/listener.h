/* The program's callbacks for the driver's log messages and notifications. */
#pragma once

#include "client/session/session.h"

/* Exactly one of `on_log` and `on_notification` is set. The caller of these two holds the client's lock. */
CUresult ob_listener_add(ob_thread *thread, CUlogsCallback on_log, CUasyncCallback on_notification, CUdevice device,
                         void *data, ob_handle *handle);
CUresult ob_listener_remove(ob_thread *thread, ob_handle handle, bool to_log, CUdevice device);

ob_status ob_listener_receive(ob_session *session, const ob_notice *notice);
