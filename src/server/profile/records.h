/* Records of finished work, on their way to the client. Any thread may call these, and none calls the driver. */
#pragma once

#include "protocol/cuda/profile.h"

/* The number by which the client knows a kernel's name; zero for null, or if there is no room. */
uint32_t ob_work_records_name(const char *name);

void ob_work_records_add(const ob_work_record *record);
void ob_work_records_note_lost(size_t count);

/* Sends what has been added. */
void ob_work_records_send(void);
