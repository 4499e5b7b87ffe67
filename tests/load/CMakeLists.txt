target_sources(contract PRIVATE calls.c growth.c limits.c sessions.c)
