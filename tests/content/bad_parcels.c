/* A client whose parcels are wrong, as a faulty one's might be. Prints how the worker takes that.
 * usage: bad_parcels MISTAKE */
#include <stdio.h>
#include <stdlib.h>

#include "content/codec.h"
#include "generated/calls.h"
#include "job/job.h"
#include "protocol/window.h"

static ob_link *worker;

static void send_message(uint32_t type, uint32_t subject, const void *body, size_t size)
{
    ob_link_send(worker,
                 (struct iovec[]){{&(ob_message_head){type, subject}, sizeof(ob_message_head)}, {(void *)body, size}},
                 2);
}

static void send_label(ob_parcel_message what, ob_parcel_label label)
{
    send_message(OB_MESSAGE_PARCEL, what, &label, sizeof label);
}

static void send_body(ob_parcel_label label, const void *bytes, size_t size)
{
    send_label(OB_PARCEL_LABEL, label);
    send_message(OB_MESSAGE_PARCEL, OB_PARCEL_BODY, bytes, size);
}

static void take_parcel(bool waited, uint64_t size)
{
    struct {
        ob_command_head head;
        uint64_t name, image_size, size;
    } command = {{OB_OP_obImageParcel, waited, 3 * sizeof(uint64_t)}, 1, OB_CONTENT_PIECE, size};
    send_message(OB_MESSAGE_COMMANDS, 0, &command, sizeof command);
}

/* Returns at a notice with that code. Exits, with the reason, if the worker gives up. */
static void await_notice(ob_parcel_notice code)
{
    static uint8_t message[1 << 16];
    for (size_t size; ob_link_receive(worker, message, sizeof message, &size) == OB_OK;) {
        ob_notice notice;
        memcpy(&notice, message, sizeof notice);
        if (notice.type == OB_NOTICE_PARCEL && notice.code == code)
            return;
        if (notice.type == OB_NOTICE_FATAL) {
            printf("%.*s\n", (int)notice.size, message + sizeof notice);
            exit(EXIT_SUCCESS);
        }
    }
    puts("the worker died");
    exit(EXIT_FAILURE);
}

static void make_mistake(const char *name)
{
    static const char wrong[8] = "not this";
    ob_parcel_label label = {.size = sizeof wrong, .keep = true};
    ob_digest_piece("but this", sizeof wrong, &label.digest);
    if (strcmp(name, "false-digest") == 0) {
        send_body(label, wrong, sizeof wrong);
        label.serial++;
        send_label(OB_PARCEL_REFERENCE, label);
    } else if (strcmp(name, "past-the-window") == 0) {
        send_label(OB_PARCEL_REFERENCE, (ob_parcel_label){.serial = OB_PARCEL_WINDOW});
    } else if (strcmp(name, "too-large") == 0) {
        send_label(OB_PARCEL_REFERENCE, (ob_parcel_label){.size = OB_CONTENT_PIECE + 1});
    } else if (strcmp(name, "twice") == 0) {
        send_body(label, wrong, sizeof wrong);
        send_body(label, wrong, sizeof wrong);
    } else if (strcmp(name, "no-label") == 0) {
        send_message(OB_MESSAGE_PARCEL, OB_PARCEL_BODY, wrong, sizeof wrong);
    } else if (strcmp(name, "short-body") == 0) {
        send_body(label, wrong, sizeof wrong - 1);
    } else if (strcmp(name, "not-zstd") == 0) {
        label.packing = OB_PACKING_PLANES;
        send_body(label, wrong, sizeof wrong);
    } else if (strcmp(name, "other-size") == 0) {
        send_body(label, wrong, sizeof wrong);
        take_parcel(false, sizeof wrong + 1);
    } else if (strcmp(name, "long-slices") == 0) {
        static const uint8_t slice[OB_CONTENT_PIECE];
        send_label(OB_PARCEL_LABEL, label);
        send_message(OB_MESSAGE_PARCEL, OB_PARCEL_SLICE, slice, sizeof slice);
        send_message(OB_MESSAGE_PARCEL, OB_PARCEL_SLICE, slice, sizeof slice);
    } else if (strcmp(name, "abandoned-image") == 0) {
        send_label(OB_PARCEL_ABANDONED, label);
        take_parcel(false, sizeof wrong);
    } else if (strcmp(name, "waited") == 0) {
        take_parcel(true, sizeof wrong);
    }
}

int main(int count, char **arguments)
{
    ob_job_connection connection;
    ob_error error = {.message = "usage: bad_parcels MISTAKE"};
    if (count != 2 || ob_job_join(OB_SERVICE_CUDA, &connection, &error) != OB_OK) {
        puts(error.message);
        return EXIT_FAILURE;
    }
    worker = connection.link;
    send_message(OB_MESSAGE_OPEN, 0, &(ob_open){ob_essential_signature(), {OB_FIRST_WINDOW, OB_WINDOW_SIZE}},
                 sizeof(ob_open));
    send_message(OB_MESSAGE_PARCEL, OB_PARCEL_WISHES, &(ob_parcel_wishes){.cache = true}, sizeof(ob_parcel_wishes));
    await_notice(OB_PARCEL_HOLDINGS);
    if (strncmp(arguments[1], "commands", strlen("commands")) == 0)
        send_message(OB_MESSAGE_PACKED_COMMANDS, strstr(arguments[1], "large") != NULL ? UINT32_MAX : 64, "not zstd",
                     8);
    else
        make_mistake(arguments[1]);
    await_notice(OB_PARCEL_MISSING);
    puts("missing");
    return EXIT_SUCCESS;
}
