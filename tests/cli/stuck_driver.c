/* A driver that never returns from loading while the file named by OUTBOARD_TEST_STUCK exists. */
#include <stdlib.h>
#include <unistd.h>

__attribute__((constructor)) static void get_stuck(void)
{
    const char *flag = getenv("OUTBOARD_TEST_STUCK");
    while (flag != NULL && access(flag, F_OK) == 0)
        pause();
}
