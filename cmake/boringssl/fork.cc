// Compiled in one unit with BoringSSL's thread_pthread.cc. Each thread takes this lock of that file at its first record
// and at its exit, so a fork may copy it while it is held. What it guards is only ever set to one value.
__attribute__((constructor)) static void free_lock_after_fork()
{
    pthread_atfork(nullptr, nullptr, [] { pthread_mutex_init(&g_destructors_lock, nullptr); });
}
