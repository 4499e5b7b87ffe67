/* Embedded services on loopback, and short ways to write tensors and calls. */
#pragma once

#include <outboard/store.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

/* clang-format off */
#include <cmocka.h>
/* clang-format on */

#include "base/compiler.h"
#include "link/relay.h"

#define RIG_KEY "00112233445566778899aabbccddeeff00112233445566778899aabbccddeeff"
#define F32 ((ob_type){OB_TYPE_FLOAT, 32, 1})
#define U8 ((ob_type){OB_TYPE_UINT, 8, 1})
#define CALL(...) (&(ob_store_call){sizeof(ob_store_call), __VA_ARGS__})
#define UPDATE(...) (&(ob_store_update){sizeof(ob_store_update), __VA_ARGS__})

#define expect_ok(call) expect_result(call, OB_STORE_OK, "", __FILE__, __LINE__)
#define expect_failure(call, result, words) expect_result(call, result, words, __FILE__, __LINE__)
void expect_result(ob_store_result got, ob_store_result wanted, const char *words, const char *file, int line);

enum { RIG_MOST_SERVERS = 3, PATIENCE_MS = 60000 };

typedef struct rig {
    size_t count;
    ob_store_service *services[RIG_MOST_SERVERS];
    relay *relays[RIG_MOST_SERVERS];
    char servers[200], relayed[200];
    ob_store *store;
} rig;

/* `options` may be null. Its key and size are filled in. */
ob_store_service *start_service(const ob_store_service_options *options);
ob_store *open_store(const char *servers, const char *space);

/* Each has a numbered folder in the directory of `options`, if that names one. */
rig *rig_start(size_t count, const ob_store_service_options *options);
void rig_stop(rig *self);

/* The addresses of relays in front of the servers. */
const char *rig_relay(rig *self);
void rig_cut_randomly(rig *self, unsigned cuts);
unsigned rig_count_cuts(rig *self);

/* Fixtures whose state is a rig. */
int with_one_server(void **state);
int with_three_servers(void **state);
int stop_servers(void **state);
#define ON_ONE(test) cmocka_unit_test_setup_teardown(test, with_one_server, stop_servers)
#define ON_THREE(test)                                                                                                 \
    {                                                                                                                  \
#test " on three servers", test, with_three_servers, stop_servers, NULL                                        \
    }
#define ON_BOTH(test) ON_ONE(test), ON_THREE(test)

ob_tensor vector(const char *name, ob_type type, const void *data, int64_t length);
ob_tensor matrix(const char *name, const float *data, int64_t rows, int64_t columns);
ob_tensor rows_of(const char *name, const float *data, const int64_t *ids, int64_t count, int64_t columns);

uint64_t draw(uint64_t *seed);

/* From -1 to 1. The caller frees them. */
float *random_floats(size_t count, uint64_t *seed);

ob_store_usage measure(ob_store *store);

/* Fails unless the store has just these bytes under that name. `pin` may be null. */
void expect_stored(ob_store *store, const ob_store_pin *pin, const char *name, const void *bytes, size_t size);

/* Fails unless they hold the same tensors, at whatever versions. */
void expect_same(ob_store *a, ob_store *b);

/* A new one, and its removal. */
char *make_folder(void);
void remove_folder(char *path);
