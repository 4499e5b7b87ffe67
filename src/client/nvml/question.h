/* A call of an unchanging function, without what the caller's outputs held; and the calls that usually follow one. */
#pragma once

#include "protocol/nvml.h"

/* Equal questions have equal bytes. */
typedef struct ob_nvml_question {
    uint16_t index;
    uint16_t sizes[OB_NVML_MAX_SLOTS]; /* UINT16_MAX for a null pointer */
    uint8_t bytes[254];                /* the slots in a row, with zeroes for the outputs */
} ob_nvml_question;

enum { OB_NVML_MOST_QUESTIONS = 64 };

typedef struct ob_nvml_questions {
    size_t count;
    ob_nvml_question each[OB_NVML_MOST_QUESTIONS];
} ob_nvml_questions;

/* False if its answer may change, or it is too long. */
bool ob_nvml_question_from(size_t index, const ob_nvml_bytes *request, ob_nvml_question *question);

/* Makes it a request whose outputs hold `filler`. That uses the question's memory, and spoils it. */
ob_nvml_message ob_nvml_question_pose(ob_nvml_question *question, uint8_t filler);

/* Whether all handles with this role are whole GPUs. Anything else, such as a MIG device, can be destroyed. */
bool ob_nvml_names_only_gpus(size_t index, const ob_nvml_bytes *parts, ob_nvml_role role);

/* These append. `gpus` has a bit for each GPU whose handle the program has been given. */
void ob_nvml_foresee_after_init(ob_nvml_questions *questions);
void ob_nvml_foresee_after(const ob_nvml_question *asked, uint64_t gpus, ob_nvml_questions *questions);
