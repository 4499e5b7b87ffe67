/* Which pages were written since they were last scanned, from the kernel's asynchronous write protection.
 *
 * No signal is raised and no protection is visible, so system calls and the program's SIGSEGV handler are untouched.
 * Where the kernel refuses there is no watch, and the caller must take every page as written. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct ob_watch ob_watch;

typedef void ob_watch_report(void *context, uintptr_t start, uintptr_t end);

/* Null unless a trial write was really reported: Linux before 6.7, gVisor and Docker's default profile all refuse.
 * A watch serves only the process that opened it: a scan in a forked child would take the parent's reports. */
ob_watch *ob_watch_open(void);
void ob_watch_close(ob_watch *watch);

/* Watches the whole pages [start, end). Refuses shared mappings, which can be written through another mapping. */
bool ob_watch_add(ob_watch *watch, uintptr_t start, uintptr_t end);
void ob_watch_remove(ob_watch *watch, uintptr_t start, uintptr_t end);

/* Reports the written pages of [start, end) and watches them again; the first scan reports all. A write that races with
 * a scan is either readable once the scan returns or reported by the next. False: the range is no longer watched. */
bool ob_watch_scan(ob_watch *watch, uintptr_t start, uintptr_t end, ob_watch_report *report, void *context);

size_t ob_page_size(void);

/* Whether every page that [start, end) touches is mapped. */
bool ob_pages_mapped(uintptr_t start, uintptr_t end);
