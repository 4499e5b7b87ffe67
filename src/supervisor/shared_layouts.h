/* Children outlive a restart, and keep the release that started them. This describes what they share with the
 * supervisor as raw bytes, so that a successor can tell whether it would understand them. */
#pragma once

#include "supervisor/bequest.h"

typedef enum ob_child_kind { OB_WORKERS, OB_STORE_PROCESS } ob_child_kind;

void ob_shared_layouts_bequeath(ob_bequest_draft *draft);

/* The name of a part that the predecessor had, and that this build lacks or has elsewhere. Null if there is none. */
const char *ob_shared_layouts_find_change(const ob_bequest *bequest, ob_child_kind kind);
