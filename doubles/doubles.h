/* What a test can do to the simulated devices. Link with -ldoubles. See docs/doubles.md.
 *
 * These stand in for a framework and its kernels. They need no context, never wait for the device,
 * and count neither as calls nor as leaks. Misuse aborts. A device is "cuda:N" or "npu:N".
 */
#ifndef DOUBLES_H
#define DOUBLES_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Every byte of new and freed memory, and of what an aborted sender did not send. */
#define DOUBLES_POISON 0xdb

/* Without `exportable`, CUDA IPC refuses the memory, as it does PyTorch's expandable segments. */
void *doubles_alloc(const char *device, size_t len_bytes, int exportable);
void doubles_free(void *address);

/* These reach any device memory at once, outside every stream's order. */
void doubles_write(void *address, const uint8_t *bytes, size_t len_bytes);
void doubles_read(void *bytes, const void *address, size_t len_bytes);

/* A new non-blocking stream, and a handle for the device's default one. Both last until exit. */
void *doubles_stream(const char *device);
void *doubles_default_stream(const char *device);

/* Kernels: one that writes a copy of `bytes`, one that takes time, and one that runs until released. */
void doubles_stream_write(void *stream, void *address, const uint8_t *bytes, size_t len_bytes);
void doubles_stream_delay(void *stream, uint64_t milliseconds);
void doubles_stream_hold(void *stream);
void doubles_stream_release(void *stream);
void doubles_stream_synchronize(void *stream);

/* A counter of this process, such as "sent_bytes", or how often it has called a vendor's function. */
uint64_t doubles_counter(const char *name);

/* Adds a fault, such as "ncclSend@2=stall:4096", whose calls count from now. "" removes them all. */
void doubles_fault(const char *text);

#ifdef __cplusplus
}
#endif

#endif
