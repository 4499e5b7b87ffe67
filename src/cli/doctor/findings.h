/* What `outboard doctor` has found, as lines of text or as one JSON object. */
#pragma once

#include <stdbool.h>

#include "job/key.h"
#include "link/core/address.h"

typedef enum ob_grade { OB_GRADE_OK, OB_GRADE_NOTE, OB_GRADE_WARNING, OB_GRADE_FAILED } ob_grade;

void ob_findings_begin(bool as_json);

/* Later findings are about this server, or about none if it is null. */
void ob_findings_concern(const ob_address *server);

void ob_finding(ob_grade grade, const char *check, const char *format, ...) OB_PRINTF(3, 4);

/* Adds a field to the latest finding's JSON. */
void ob_finding_number(const char *name, double value);

/* Returns the exit status. */
int ob_findings_end(void);

/* The checks. `shim` is the path of Outboard's libcuda.so.1, or null if it is missing. `key_error` is null
 * unless the key could not be read. */
void ob_examine_server(const ob_address *server, const ob_key *key, const ob_error *key_error, const char *shim,
                       int *cuda_version);
void ob_examine_programs(const char *python, const char *shim, int cuda_version);
