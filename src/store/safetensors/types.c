/* The format's names for DLPack's types. */
#include <string.h>

#include "store/safetensors/safetensors.h"

/* The codes are those of DLPack's DLDataTypeCode. */
static const struct {
    const char *name;
    uint8_t code, bits;
} types[] = {
    {"I8", 0, 8},           {"I16", 0, 16},     {"I32", 0, 32},     {"I64", 0, 64},         {"U8", 1, 8},
    {"U16", 1, 16},         {"U32", 1, 32},     {"U64", 1, 64},     {"F16", 2, 16},         {"F32", 2, 32},
    {"F64", 2, 64},         {"BF16", 4, 16},    {"C64", 5, 64},     {"BOOL", 6, 8},         {"F8_E4M3", 10, 8},
    {"F8_E4M3FNUZ", 11, 8}, {"F8_E5M2", 12, 8}, {"F8_E8M0", 14, 8}, {"F8_E5M2FNUZ", 13, 8}, {"F6_E2M3", 15, 6},
    {"F6_E3M2", 16, 6},     {"F4", 17, 4},
};

const char *ob_safetensors_type_name(ob_safetensors_type type)
{
    for (size_t i = 0; i < OB_COUNT(types); i++)
        if (types[i].code == type.code && types[i].bits == type.bits && type.lanes == 1)
            return types[i].name;
    return NULL;
}

bool ob_safetensors_type_parse(const char *name, ob_safetensors_type *type)
{
    for (size_t i = 0; i < OB_COUNT(types); i++) {
        if (strcmp(types[i].name, name) == 0) {
            *type = (ob_safetensors_type){types[i].code, types[i].bits, 1};
            return true;
        }
    }
    return false;
}

bool ob_safetensors_bits(const ob_safetensors_tensor *tensor, uint64_t *bits)
{
    int64_t product = (int64_t)tensor->type.bits * tensor->type.lanes;
    bool empty = false;
    for (int32_t i = 0; i < tensor->ndim; i++) {
        empty |= tensor->shape[i] == 0;
        if (tensor->shape[i] < 0 ||
            (tensor->shape[i] > 0 && __builtin_mul_overflow(product, tensor->shape[i], &product)))
            return false;
    }
    *bits = empty ? 0 : (uint64_t)product;
    return true;
}
