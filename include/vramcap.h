/* vramcap's C API. Generated from src/api.rs by cbindgen: do not edit.
 * SPDX-License-Identifier: MIT
 *
 * There is no library to link (but -ldl before glibc 2.34), and every call is safe without the
 * preload. A status is VRAMCAP_OK, or an error that vramcap_last_error() describes. */

#pragma once

#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>

/**
 * The call succeeded.
 */
#define VRAMCAP_OK 0

/**
 * An argument was null or not understood.
 */
#define VRAMCAP_INVALID_ARGUMENT 1

/**
 * CUDA has not been initialised, or has no such device.
 */
#define VRAMCAP_NO_DEVICE 2

/**
 * vramcap could not start, as with a bad setting.
 */
#define VRAMCAP_NOT_STARTED 3

/**
 * vramcap is not preloaded into this process.
 */
#define VRAMCAP_NOT_ACTIVE 4

/**
 * One device's figures, in bytes. Later versions only add fields at the end.
 */
typedef struct vramcap_stats {
  /**
   * How many bytes of this struct were filled in.
   */
  uint64_t size;
  /**
   * The card's own size.
   */
  uint64_t real_total;
  /**
   * The most that this process may use; the whole card when there is no cap.
   */
  uint64_t limit;
  /**
   * The total that this process is shown.
   */
  uint64_t total;
  /**
   * The free memory that this process is shown.
   */
  uint64_t free;
  /**
   * What the group holds on the card. Spilled and imported memory is not counted.
   */
  uint64_t used;
  /**
   * This process's part of `used`.
   */
  uint64_t process_used;
  /**
   * The highest `used` since the start or `vramcap_reset_peak`.
   */
  uint64_t peak;
  /**
   * Host memory that stands in for this card's.
   */
  uint64_t spilled;
  /**
   * The highest `spilled`.
   */
  uint64_t spilled_peak;
  /**
   * How many requests were refused, by vramcap or by the driver.
   */
  uint64_t refusals;
  /**
   * The largest of them.
   */
  uint64_t largest_refused;
} vramcap_stats;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * 1 if vramcap is preloaded into this process, and otherwise 0.
 */
int vramcap_active(void);

/**
 * The library's version, such as "0.2.0".
 */
const char *vramcap_version(void);

/**
 * Why this thread's latest failing call failed. Valid until its next call.
 */
const char *vramcap_last_error(void);

/**
 * Fills in the first `size` bytes of `out` for the device with this CUDA ordinal.
 *
 * # Safety
 * `out` is valid for writing `size` bytes.
 */
int vramcap_get_stats(int cuda_ordinal, struct vramcap_stats *out, size_t size);

/**
 * Binds this process to a limit, spelled as the `limit` setting is, on top of those in force.
 * It frees nothing. `token`, unless null, gets a value for `vramcap_restore_limit`.
 *
 * # Safety
 * `size_text` is a C string, and `token` is null or valid for writing.
 */
int vramcap_lower_limit(const char *size_text, uint64_t *token);

/**
 * Lifts the limit that `token` stands for. Limits may be restored in any order.
 */
int vramcap_restore_limit(uint64_t token);

/**
 * Starts `vramcap_stats.peak` afresh for the whole group. The report keeps the whole run's peak.
 */
int vramcap_reset_peak(void);

/**
 * Begins a phase that shows in the report, or with null ends it.
 *
 * # Safety
 * `name` is a C string, or null.
 */
int vramcap_phase(const char *name);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

/* Each call looks for its function at run time. A weak symbol would do in a PIE, but elsewhere the
 * linker settles it as missing for good. */
#define VRAMCAP_CALL_(function, arguments, otherwise)                                  \
    (dlsym(NULL, #function)                                                            \
         ? (__extension__(__typeof__(&function)) dlsym(NULL, #function)) arguments     \
         : (otherwise))

#define vramcap_active() VRAMCAP_CALL_(vramcap_active, (), 0)
#define vramcap_version() VRAMCAP_CALL_(vramcap_version, (), "")
#define vramcap_last_error() VRAMCAP_CALL_(vramcap_last_error, (), "vramcap is not preloaded")
#define vramcap_get_stats(cuda_ordinal, out, size) \
    VRAMCAP_CALL_(vramcap_get_stats, (cuda_ordinal, out, size), VRAMCAP_NOT_ACTIVE)
#define vramcap_lower_limit(size_text, token) \
    VRAMCAP_CALL_(vramcap_lower_limit, (size_text, token), VRAMCAP_NOT_ACTIVE)
#define vramcap_restore_limit(token) VRAMCAP_CALL_(vramcap_restore_limit, (token), VRAMCAP_NOT_ACTIVE)
#define vramcap_reset_peak() VRAMCAP_CALL_(vramcap_reset_peak, (), VRAMCAP_NOT_ACTIVE)
#define vramcap_phase(name) VRAMCAP_CALL_(vramcap_phase, (name), VRAMCAP_NOT_ACTIVE)
