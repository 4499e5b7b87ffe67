/* The places that waited, as `--stats` and `--report` give them. */
#pragma once

#include "cli/run/places.h"

void ob_places_print(ob_places places);

/* One line, which the caller frees; null when out of memory. */
char *ob_place_to_json(const ob_place *place);
