/* Many sends in one system call, through io_submit.
 *
 * Each send wakes a process, which often takes the CPU as soon as the call returns. With one call
 * that happens once for a whole batch. A non-blocking socket is written during the call, so nothing
 * is in flight between calls. There is no MSG_NOSIGNAL, but Python ignores SIGPIPE.
 */

#include <errno.h>
#include <linux/aio_abi.h>
#include <stddef.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MOST_SENDS 64 /* they count against fs.aio-max-nr, which the whole machine shares */

typedef aio_context_t Sender; /* 0 if there is none */

typedef struct {
    int fd;
    const char *bytes;
    size_t size;
    size_t sent;
} Send;

/* A Sender is the address of this ring, in which the kernel puts results (fs/aio.c). */
typedef struct {
    unsigned id, size, head, tail, magic, compatible_features, incompatible_features, header_length;
    struct io_event results[];
} Ring;

#define RING_MAGIC 0xa10a10a1

/* Like io_getevents, but with no system call if the results are in the ring. A sandbox may not fill that. */
static long collect(Sender sender, long owed, struct io_event *results) {
    Ring *ring = (Ring *)sender;
    long count = 0;
    if (ring->magic == RING_MAGIC && !ring->incompatible_features) {
        unsigned head = ring->head, tail = __atomic_load_n(&ring->tail, __ATOMIC_ACQUIRE);
        for (; head != tail && count < owed; head = head + 1 < ring->size ? head + 1 : 0)
            results[count++] = ring->results[head];
        __atomic_store_n(&ring->head, head, __ATOMIC_RELEASE);
    }
    return count ? count : syscall(SYS_io_getevents, sender, owed, owed, results, NULL);
}

static void close_sender(Sender *sender) {
    if (*sender)
        syscall(SYS_io_destroy, *sender);
    *sender = 0;
}

/* A send that fails, or that the kernel does not take, is left with `sent` at 0. */
static void send_together(Sender *sender, Send *sends, long count) {
    struct iocb requests[MOST_SENDS], *listed[MOST_SENDS];
    struct io_event results[MOST_SENDS];
    for (long index = 0; index < count; index++) {
        requests[index] = (struct iocb){
            .aio_data = index,
            .aio_lio_opcode = IOCB_CMD_PWRITE,
            .aio_fildes = sends[index].fd,
            .aio_buf = (size_t)sends[index].bytes,
            .aio_nbytes = sends[index].size,
        };
        listed[index] = &requests[index];
    }
    for (long owed = syscall(SYS_io_submit, *sender, count, listed); owed > 0;) {
        long collected = collect(*sender, owed, results);
        if (collected < 0 && errno != EINTR) {
            /* It is unknown what was sent, and a retry could send bytes twice. */
            for (long index = 0; index < count; index++)
                shutdown(sends[index].fd, SHUT_RDWR);
            close_sender(sender);
            return;
        }
        for (long index = 0; index < collected; index++, owed--)
            sends[results[index].data].sent = results[index].res > 0 ? results[index].res : 0;
    }
}

/* Makes a test send, since a sandbox may forbid one of the calls, or allow them only for files. */
static Sender open_sender(void) {
    Sender sender = 0;
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, pair) < 0)
        return 0;
    Send trial = {pair[0], "?", 1, 0};
    if (syscall(SYS_io_setup, MOST_SENDS, &sender) == 0)
        send_together(&sender, &trial, 1);
    close(pair[0]);
    close(pair[1]);
    if (!trial.sent)
        close_sender(&sender);
    return sender;
}
