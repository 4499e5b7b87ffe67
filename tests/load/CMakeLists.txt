target_sources(contract PRIVATE calls.c growth.c sessions.c)
