/* Part of kiln.h: statuses, logging, devices and plain types. */
#ifndef KILN_C_BASE_H
#define KILN_C_BASE_H

#include <stddef.h>
#include <stdint.h>

#define KILN_C_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t kiln_status;
enum {
  KILN_OK = 0,
  KILN_INVALID_ARGUMENT,
  KILN_NOT_FOUND,
  KILN_UNSUPPORTED,
  KILN_NO_DRIVER,
  KILN_NO_COMPILER,
  KILN_COMPILE_ERROR,
  KILN_DRIVER_ERROR,
  KILN_OUT_OF_MEMORY,
  KILN_IO_ERROR,
  KILN_BAD_FORMAT,
  KILN_KERNEL_FAILED,  /* the debug launcher: this launch failed */
  KILN_ALREADY_BROKEN, /* the debug launcher: earlier work had failed */
  KILN_INTERNAL_ERROR
};

KILN_C_API const char* kiln_version(void);
KILN_C_API const char* kiln_status_name(kiln_status status);
/* Of this thread's latest failure, and valid until its next. Empty if there was none. */
KILN_C_API const char* kiln_last_error(void);
/* That failure's CUresult, or 0 if the driver wasn't the one to refuse. */
KILN_C_API int32_t kiln_last_driver_result(void);

typedef int32_t kiln_log_level;
enum {
  KILN_LOG_TRACE,
  KILN_LOG_DEBUG,
  KILN_LOG_INFO,
  KILN_LOG_WARN,
  KILN_LOG_ERROR,
  KILN_LOG_CRITICAL,
  KILN_LOG_OFF
};
typedef void (*kiln_log_callback)(kiln_log_level level, const char* message, void* user);

KILN_C_API kiln_status kiln_set_log_level(kiln_log_level level);
/* It is called from any thread. Null restores standard error. */
KILN_C_API kiln_status kiln_set_log_callback(kiln_log_callback callback, void* user);

/* A CUstream or cudaStream_t. Null is the default stream. */
typedef struct CUstream_st* kiln_stream;
/* A CUdeviceptr, or a pointer from cudaMalloc cast through uintptr_t. */
typedef unsigned long long kiln_address;

typedef int32_t kiln_switch;
enum { KILN_DEFAULT, KILN_OFF, KILN_ON };

typedef int32_t kiln_type;
enum {
  KILN_BOOL = 1,
  KILN_I8,
  KILN_U8,
  KILN_I16,
  KILN_U16,
  KILN_I32,
  KILN_U32,
  KILN_I64,
  KILN_U64,
  KILN_F16,
  KILN_BF16,
  KILN_F32,
  KILN_F64,
  KILN_E4M3,
  KILN_E5M2
};

/* Zero when there is no driver. */
KILN_C_API int32_t kiln_device_count(void);
KILN_C_API kiln_status kiln_synchronize(kiln_stream stream);

/* Device memory for programs that bring none of their own, in the context of `stream`. */
typedef struct kiln_buffer kiln_buffer;
KILN_C_API kiln_status kiln_buffer_create(size_t bytes, kiln_stream stream, kiln_buffer** buffer);
KILN_C_API void kiln_buffer_destroy(kiln_buffer* buffer);
KILN_C_API kiln_address kiln_buffer_address(const kiln_buffer* buffer);
/* These two are ordered on `stream`, and return when the copy is done. */
KILN_C_API kiln_status kiln_copy_to_device(kiln_address to, const void* from, size_t bytes,
                                           kiln_stream stream);
KILN_C_API kiln_status kiln_copy_to_host(void* to, kiln_address from, size_t bytes,
                                         kiln_stream stream);

#ifdef __cplusplus
}
#endif

#endif
