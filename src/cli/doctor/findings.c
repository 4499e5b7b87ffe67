#include "cli/doctor/findings.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/json.h"

enum { FORMAT_VERSION = 1 };

static struct {
    bool as_json;
    ob_json json;
    yyjson_mut_val *checks, *latest;
    ob_address_text server;
    bool has_failed;
} findings;

void ob_findings_begin(bool as_json)
{
    findings.as_json = as_json;
    if (as_json)
        ob_json_begin(&findings.json);
    findings.checks = yyjson_mut_arr(findings.json.doc);
}

void ob_findings_concern(const ob_address *server)
{
    findings.server = server != NULL ? ob_address_format(server) : (ob_address_text){0};
}

void ob_finding(ob_grade grade, const char *check, const char *format, ...)
{
    static const char *const grades[] = {"ok", "note", "warning", "failed"};
    char detail[1024];
    va_list values;
    va_start(values, format);
    vsnprintf(detail, sizeof detail, format, values);
    va_end(values);
    findings.has_failed |= grade == OB_GRADE_FAILED;
    for (char *c = detail; *c != '\0'; c++) { /* some of it is a peer's text */
        if ((unsigned char)*c < ' ' || *c == 0x7f)
            *c = '?';
    }
    if (!findings.as_json) {
        printf("%-8s %-11s %s\n", grades[grade], check, detail);
        fflush(stdout);
        return;
    }
    findings.latest = yyjson_mut_arr_add_obj(findings.json.doc, findings.checks);
    ob_json_add_text(&findings.json, findings.latest, "check", check);
    ob_json_add_text(&findings.json, findings.latest, "status", grades[grade]);
    if (findings.server.text[0] != '\0')
        ob_json_add_text(&findings.json, findings.latest, "server", findings.server.text);
    ob_json_add_text(&findings.json, findings.latest, "detail", detail);
}

void ob_finding_number(const char *name, double value)
{
    char text[32];
    snprintf(text, sizeof text, "%.6g", value);
    yyjson_mut_doc *doc = findings.json.doc;
    yyjson_mut_obj_add(findings.latest, yyjson_mut_strcpy(doc, name), yyjson_mut_rawcpy(doc, text));
}

int ob_findings_end(void)
{
    if (findings.as_json) {
        yyjson_mut_doc *doc = findings.json.doc;
        yyjson_mut_val *all = yyjson_mut_obj(doc);
        yyjson_mut_obj_add_int(doc, all, "version", FORMAT_VERSION);
        yyjson_mut_obj_add_bool(doc, all, "ok", !findings.has_failed);
        yyjson_mut_obj_add_val(doc, all, "checks", findings.checks);
        ob_json_print(&findings.json, all, YYJSON_WRITE_PRETTY_TWO_SPACES);
    }
    return findings.has_failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
