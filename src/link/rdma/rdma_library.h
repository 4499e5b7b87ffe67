/* rdma-core, loaded only when an rdma:// address is used, so that nobody else needs it installed. */
#pragma once

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>

#include "base/error.h"

/* Posting and polling are inline functions of the headers, and need no entry. */
// clang-format off
#define OB_RDMA_FUNCTIONS(X) \
    X(ibv_get_device_list) X(ibv_free_device_list) X(ibv_alloc_pd) X(ibv_dealloc_pd) X(ibv_reg_mr) X(ibv_dereg_mr) \
    X(ibv_create_comp_channel) X(ibv_destroy_comp_channel) X(ibv_create_cq) X(ibv_destroy_cq) X(ibv_get_cq_event) \
    X(ibv_ack_cq_events) X(rdma_create_event_channel) X(rdma_destroy_event_channel) X(rdma_create_id) \
    X(rdma_destroy_id) X(rdma_bind_addr) X(rdma_listen) X(rdma_get_src_port) X(rdma_resolve_addr) \
    X(rdma_resolve_route) X(rdma_create_qp) X(rdma_destroy_qp) X(rdma_connect) X(rdma_accept) X(rdma_reject) \
    X(rdma_get_cm_event) X(rdma_ack_cm_event) X(rdma_event_str) X(ibv_fork_init)
// clang-format on
#undef ibv_reg_mr /* a macro around the function of that name */

#define OB_RDMA_POINTER(name) __typeof__(name) *name; /* NOLINT(bugprone-macro-parentheses) */
extern struct ob_rdma_library {
    OB_RDMA_FUNCTIONS(OB_RDMA_POINTER)
    int (*ibv_is_fork_initialized)(void); /* null in an older rdma-core */
    bool may_pin_programs_pages;
} ob_rdma;

/* Fills `ob_rdma`, and checks that this machine has an RDMA device. */
ob_status ob_rdma_load(ob_error *error);

/* The part of that which keeps a `fork` from taking pages away from the device. Returns an errno, or zero. */
int ob_rdma_guard_against_forks(void);
