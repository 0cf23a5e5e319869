/* forwarder PORT MICROSECONDS: a loopback relay that holds each request for that long, and passes replies on at once.
 *
 * It prints the port that it listens on. For each line on stdin it prints three totals: round trips, writes held, and
 * nanoseconds for which they were held. It ends when stdin does. Its sends block, so it suits only small messages.
 */
#define _GNU_SOURCE
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

#define SLOTS 512
#define SECOND 1000000000LL

/* After the first two slots, each pair is a pooler's socket (even) and the server's (odd). */
enum { CONTROL, LISTENER, FIRST };

struct request {
    struct request *next;
    long long arrived;
    int slot;
    size_t size; /* zero for the end of the connection, which must not overtake its requests */
    char data[];
};

static struct pollfd watched[SLOTS];
static int sockets[SLOTS], used = FIRST;
static bool answered[SLOTS];
static struct request *head, **tail = &head;
static long long round_trips, writes, held;

static void require(bool succeeded, const char *what) {
    if (!succeeded) {
        perror(what);
        exit(1);
    }
}

static long long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

static struct sockaddr_in loopback(int port) {
    return (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

static void open_pair(int port) {
    int slot = FIRST, on = 1;
    while (slot < used && sockets[slot])
        slot += 2;
    require(slot < SLOTS, "too many connections");
    used = slot < used ? used : slot + 2;
    struct sockaddr_in server = loopback(port);
    sockets[slot] = accept(watched[LISTENER].fd, NULL, NULL);
    sockets[slot + 1] = socket(AF_INET, SOCK_STREAM, 0);
    require(sockets[slot] > 0, "accept");
    require(connect(sockets[slot + 1], (struct sockaddr *)&server, sizeof server) == 0, "connect");
    for (int each = slot; each < slot + 2; each++) {
        setsockopt(sockets[each], IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
        watched[each] = (struct pollfd){.fd = sockets[each], .events = POLLIN};
    }
}

static void hold(int slot, const char *data, size_t size) {
    struct request *request = malloc(sizeof *request + size);
    require(request, "malloc");
    *request = (struct request){.arrived = now(), .slot = slot, .size = size};
    memcpy(request->data, data, size);
    *tail = request;
    tail = &request->next;
}

static void release_oldest(void) {
    struct request *request = head;
    int slot = request->slot;
    if (!(head = request->next))
        tail = &head;
    if (request->size) {
        writes++;
        held += now() - request->arrived;
        send(sockets[slot + 1], request->data, request->size, MSG_NOSIGNAL);
    } else {
        close(sockets[slot]);
        close(sockets[slot + 1]);
        sockets[slot] = 0;
    }
    free(request);
}

static void relay(int slot) {
    static char data[1 << 16];
    int pooler = slot & ~1;
    ssize_t size = read(sockets[slot], data, sizeof data);
    if (size <= 0) {
        watched[pooler] = watched[pooler + 1] = (struct pollfd){.fd = -1};
        hold(pooler, data, 0);
    } else if (slot == pooler) {
        /* A write begins a round trip if a reply came before it. Writes that do not wait for one share a trip. */
        round_trips += answered[pooler];
        answered[pooler] = false;
        hold(pooler, data, size);
    } else {
        answered[pooler] = true;
        send(sockets[pooler], data, size, MSG_NOSIGNAL);
    }
}

int main(int count, char **arguments) {
    require(count == 3, "usage: forwarder PORT MICROSECONDS");
    long long delay = atoll(arguments[2]) * 1000;
    struct sockaddr_in address = loopback(0);
    socklen_t length = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    require(bind(listener, (struct sockaddr *)&address, length) == 0 && listen(listener, SLOTS) == 0, "listen");
    getsockname(listener, (struct sockaddr *)&address, &length);
    dprintf(STDOUT_FILENO, "%d\n", ntohs(address.sin_port));
    prctl(PR_SET_TIMERSLACK, 1); /* by default, a timer may be 50 microseconds late */
    watched[CONTROL] = (struct pollfd){.fd = STDIN_FILENO, .events = POLLIN};
    watched[LISTENER] = (struct pollfd){.fd = listener, .events = POLLIN};
    for (;;) {
        long long left = 0;
        while (head && (left = head->arrived + delay - now()) <= 0)
            release_oldest();
        struct timespec timeout = {left / SECOND, left % SECOND};
        if (ppoll(watched, used, head ? &timeout : NULL, NULL) <= 0)
            continue;
        for (int slot = FIRST; slot < used; slot++)
            if (watched[slot].revents)
                relay(slot);
        if (watched[LISTENER].revents)
            open_pair(atoi(arguments[1]));
        if (watched[CONTROL].revents) {
            char byte;
            if (read(STDIN_FILENO, &byte, 1) <= 0)
                return 0;
            if (byte == '\n')
                dprintf(STDOUT_FILENO, "%lld %lld %lld\n", round_trips, writes, held);
        }
    }
}
