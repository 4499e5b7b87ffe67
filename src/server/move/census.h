/* What a move must find the same on both sides: the devices, the living handles, and the counts that the client and its
 * worker keep in step. */
#pragma once

#include "server/handover/record.h"

/* Fails if a handle of a kind that cannot move is alive. Does not call the driver. */
ob_status ob_census_check(ob_error *error);

ob_status ob_census_send_devices(ob_error *error);

/* The other worker destroys what it has made, and no longer lives here. */
ob_status ob_census_send_survivors(ob_error *error);

/* While no command runs. */
ob_status ob_census_send(ob_error *error);

void ob_census_take_devices(ob_reader *record);
void ob_census_take_survivors(ob_reader *record);
void ob_census_take_needed(ob_reader *record);
void ob_census_take_counters(ob_reader *record);
