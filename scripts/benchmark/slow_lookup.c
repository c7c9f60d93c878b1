/* Preloaded into a bridge, so that it slows every resolver alike: Python's and libuv's.
   While the file that LOOKUP_LOG names exists, each look-up of "localhost" adds a byte to it and
   takes 150 ms. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int getaddrinfo(const char *host, const char *service, const struct addrinfo *hints,
                struct addrinfo **found) {
    __typeof__(getaddrinfo) *real = dlsym(RTLD_NEXT, "getaddrinfo");
    if (host && strcmp(host, "localhost") == 0) {
        int log = open(getenv("LOOKUP_LOG"), O_WRONLY | O_APPEND);
        if (log >= 0) {
            if (write(log, ".", 1) == 1) usleep(150000);
            close(log);
        }
    }
    return real(host, service, hints, found);
}
