/* The part of ONNX Runtime's C API that the provider uses. The wheel has no headers.
 *
 * A table only ever grows at its end, so every later release serves this version of it. `unused_N`
 * stands for the slots from number N on that we neither call nor fill. A test holds each offset,
 * type and constant against the real header. cffi reads this file too. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define DSDK_ORT_API_VERSION 26
/* Release 1.26 has that version, but does not pass a fused node what its subgraphs read. */
#define DSDK_ORT_OLDEST_RELEASE 27

typedef struct OrtAllocator OrtAllocator;
typedef struct OrtApi OrtApi;
typedef struct OrtApiBase OrtApiBase;
typedef struct OrtDataTransferImpl OrtDataTransferImpl;
typedef struct OrtEp OrtEp;
typedef struct OrtEpApi OrtEpApi;
typedef struct OrtEpDevice OrtEpDevice;
typedef struct OrtEpFactory OrtEpFactory;
typedef struct OrtEpGraphSupportInfo OrtEpGraphSupportInfo;
typedef struct OrtEpProfilerImpl OrtEpProfilerImpl;
typedef struct OrtGraph OrtGraph;
typedef struct OrtHardwareDevice OrtHardwareDevice;
typedef struct OrtKernelContext OrtKernelContext;
typedef struct OrtKeyValuePairs OrtKeyValuePairs;
typedef struct OrtLogger OrtLogger;
typedef struct OrtMemoryDevice OrtMemoryDevice;
typedef struct OrtMemoryInfo OrtMemoryInfo;
typedef struct OrtModelEditorApi OrtModelEditorApi;
typedef struct OrtNode OrtNode;
typedef struct OrtNodeComputeContext OrtNodeComputeContext;
typedef struct OrtNodeComputeInfo OrtNodeComputeInfo;
typedef struct OrtNodeFusionOptions OrtNodeFusionOptions;
typedef struct OrtOpAttr OrtOpAttr;
typedef struct OrtProfilingEvent OrtProfilingEvent;
typedef struct OrtProfilingEventsContainer OrtProfilingEventsContainer;
typedef struct OrtRunOptions OrtRunOptions;
typedef struct OrtSessionOptions OrtSessionOptions;
typedef struct OrtStatus OrtStatus;
typedef struct OrtSyncStream OrtSyncStream;
typedef struct OrtSyncStreamImpl OrtSyncStreamImpl;
typedef struct OrtTensorTypeAndShapeInfo OrtTensorTypeAndShapeInfo;
typedef struct OrtTypeInfo OrtTypeInfo;
typedef struct OrtValue OrtValue;
typedef struct OrtValueInfo OrtValueInfo;

typedef enum { ORT_FAIL = 1, ORT_INVALID_ARGUMENT = 2, ORT_NOT_IMPLEMENTED = 9 } OrtErrorCode;
typedef enum { ORT_LOGGING_LEVEL_INFO = 1, ORT_LOGGING_LEVEL_WARNING = 2 } OrtLoggingLevel;
typedef enum { ONNX_TYPE_TENSOR = 1 } ONNXType;
/* Up to FLOAT4E2M1, the numbers are those of ONNX. */
typedef enum {
  ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT4E2M1 = 23,
  ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT2 = 24,
  ONNX_TENSOR_ELEMENT_DATA_TYPE_INT2 = 25,
} ONNXTensorElementDataType;
typedef enum {
  ORT_OP_ATTR_INT = 1,
  ORT_OP_ATTR_INTS = 2,
  ORT_OP_ATTR_FLOAT = 3,
  ORT_OP_ATTR_FLOATS = 4,
  ORT_OP_ATTR_STRING = 5,
  ORT_OP_ATTR_STRINGS = 6,
  ORT_OP_ATTR_GRAPH = 7,
  ORT_OP_ATTR_TENSOR = 8,
} OrtOpAttrType;
typedef enum {
  OrtHardwareDeviceType_CPU = 0,
  OrtHardwareDeviceType_GPU = 1,
  OrtHardwareDeviceType_NPU = 2,
} OrtHardwareDeviceType;
typedef enum {
  OrtMemoryInfoDeviceType_CPU = 0,
  OrtMemoryInfoDeviceType_GPU = 1
} OrtMemoryInfoDeviceType;
typedef enum { OrtDeviceMemoryType_DEFAULT = 0 } OrtDeviceMemoryType;
typedef enum { OrtInvalidAllocator = -1, OrtDeviceAllocator = 0 } OrtAllocatorType;
typedef enum { OrtProfilingEventCategory_KERNEL = 2 } OrtProfilingEventCategory;

/* ---- What we call -------------------------------------------------------------------------- */

struct OrtApiBase {
  const OrtApi *(*GetApi)(uint32_t);
  const char *(*GetVersionString)(void);
};

struct OrtApi {
  OrtStatus *(*CreateStatus)(OrtErrorCode, const char *);
  void *unused_1[1];
  const char *(*GetErrorMessage)(const OrtStatus *);
  void *unused_3[52];
  OrtStatus *(*CastTypeInfoToTensorInfo)(const OrtTypeInfo *, const OrtTensorTypeAndShapeInfo **);
  OrtStatus *(*GetOnnxTypeFromTypeInfo)(const OrtTypeInfo *, ONNXType *);
  void *unused_57[3];
  OrtStatus *(*GetTensorElementType)(const OrtTensorTypeAndShapeInfo *,
                                     ONNXTensorElementDataType *);
  OrtStatus *(*GetDimensionsCount)(const OrtTensorTypeAndShapeInfo *, size_t *);
  OrtStatus *(*GetDimensions)(const OrtTensorTypeAndShapeInfo *, int64_t *, size_t);
  OrtStatus *(*GetSymbolicDimensions)(const OrtTensorTypeAndShapeInfo *, const char **, size_t);
  void *unused_64[26];
  OrtStatus *(*KernelContext_GetInput)(const OrtKernelContext *, size_t, const OrtValue **);
  OrtStatus *(*KernelContext_GetOutput)(OrtKernelContext *, size_t, const int64_t *, size_t,
                                        OrtValue **);
  void *unused_92[1];
  void (*ReleaseStatus)(OrtStatus *);
  void (*ReleaseMemoryInfo)(OrtMemoryInfo *);
  void *unused_95[1];
  void (*ReleaseValue)(OrtValue *);
  void *unused_97[114];
  OrtStatus *(*CreateOpAttr)(const char *, const void *, int, OrtOpAttrType, OrtOpAttr **);
  void *unused_212[35];
  OrtStatus *(*Logger_LogMessage)(const OrtLogger *, OrtLoggingLevel, const char *, const char *,
                                  int, const char *);
  void *unused_248[24];
  OrtStatus *(*ReadOpAttr)(const OrtOpAttr *, OrtOpAttrType, void *, size_t, size_t *);
  void *unused_273[16];
  OrtStatus *(*GetValueInfoName)(const OrtValueInfo *, const char **);
  OrtStatus *(*GetValueInfoTypeInfo)(const OrtValueInfo *, const OrtTypeInfo **);
  const OrtModelEditorApi *(*GetModelEditorApi)(void);
  void *unused_292[3];
  void (*CreateKeyValuePairs)(OrtKeyValuePairs **);
  void (*AddKeyValuePair)(OrtKeyValuePairs *, const char *, const char *);
  void *unused_297[1];
  void (*GetKeyValuePairs)(const OrtKeyValuePairs *, const char *const **, const char *const **,
                           size_t *);
  void *unused_299[1];
  void (*ReleaseKeyValuePairs)(OrtKeyValuePairs *);
  void *unused_301[16];
  const OrtEpApi *(*GetEpApi)(void);
  OrtStatus *(*GetTensorSizeInBytes)(const OrtValue *, size_t *);
  void *unused_319[1];
  OrtStatus *(*CreateMemoryInfo_V2)(const char *, OrtMemoryInfoDeviceType, uint32_t, int32_t,
                                    OrtDeviceMemoryType, size_t, OrtAllocatorType,
                                    OrtMemoryInfo **);
  void *unused_321[5];
  OrtStatus *(*ValueInfo_GetInitializerValue)(const OrtValueInfo *, const OrtValue **);
  void *unused_327[4];
  OrtStatus *(*ValueInfo_IsConstantInitializer)(const OrtValueInfo *, bool *);
  void *unused_332[2];
  OrtStatus *(*Graph_GetModelPath)(const OrtGraph *, const char **);
  void *unused_335[1];
  OrtStatus *(*Graph_GetNumOperatorSets)(const OrtGraph *, size_t *);
  OrtStatus *(*Graph_GetOperatorSets)(const OrtGraph *, const char **, int64_t *, size_t);
  OrtStatus *(*Graph_GetNumInputs)(const OrtGraph *, size_t *);
  OrtStatus *(*Graph_GetInputs)(const OrtGraph *, const OrtValueInfo **, size_t);
  OrtStatus *(*Graph_GetNumOutputs)(const OrtGraph *, size_t *);
  OrtStatus *(*Graph_GetOutputs)(const OrtGraph *, const OrtValueInfo **, size_t);
  OrtStatus *(*Graph_GetNumInitializers)(const OrtGraph *, size_t *);
  OrtStatus *(*Graph_GetInitializers)(const OrtGraph *, const OrtValueInfo **, size_t);
  OrtStatus *(*Graph_GetNumNodes)(const OrtGraph *, size_t *);
  OrtStatus *(*Graph_GetNodes)(const OrtGraph *, const OrtNode **, size_t);
  OrtStatus *(*Graph_GetParentNode)(const OrtGraph *, const OrtNode **);
  void *unused_347[2];
  OrtStatus *(*Node_GetName)(const OrtNode *, const char **);
  OrtStatus *(*Node_GetOperatorType)(const OrtNode *, const char **);
  OrtStatus *(*Node_GetDomain)(const OrtNode *, const char **);
  void *unused_352[1];
  OrtStatus *(*Node_GetNumInputs)(const OrtNode *, size_t *);
  OrtStatus *(*Node_GetInputs)(const OrtNode *, const OrtValueInfo **, size_t);
  OrtStatus *(*Node_GetNumOutputs)(const OrtNode *, size_t *);
  OrtStatus *(*Node_GetOutputs)(const OrtNode *, const OrtValueInfo **, size_t);
  OrtStatus *(*Node_GetNumImplicitInputs)(const OrtNode *, size_t *);
  OrtStatus *(*Node_GetImplicitInputs)(const OrtNode *, const OrtValueInfo **, size_t);
  OrtStatus *(*Node_GetNumAttributes)(const OrtNode *, size_t *);
  OrtStatus *(*Node_GetAttributes)(const OrtNode *, const OrtOpAttr **, size_t);
  void *unused_361[1];
  OrtStatus *(*OpAttr_GetTensorAttributeAsOrtValue)(const OrtOpAttr *, OrtValue **);
  OrtStatus *(*OpAttr_GetType)(const OrtOpAttr *, OrtOpAttrType *);
  OrtStatus *(*OpAttr_GetName)(const OrtOpAttr *, const char **);
  OrtStatus *(*Node_GetNumSubgraphs)(const OrtNode *, size_t *);
  OrtStatus *(*Node_GetSubgraphs)(const OrtNode *, const OrtGraph **, size_t, const char **);
  void *unused_367[1];
  OrtStatus *(*Node_GetEpName)(const OrtNode *, const char **);
  void *unused_369[9];
  OrtStatus *(*GetTensorData)(const OrtValue *, const void **);
  OrtStatus *(*GetSessionOptionsConfigEntries)(const OrtSessionOptions *, OrtKeyValuePairs **);
  void *unused_380[10];
  bool (*TensorTypeAndShape_HasShape)(const OrtTensorTypeAndShapeInfo *);
  void *unused_391[23];
  OrtStatus *(*GetTensorElementTypeAndShapeDataReference)(const OrtValue *,
                                                          ONNXTensorElementDataType *,
                                                          const int64_t **, size_t *);
};

struct OrtEpApi {
  OrtStatus *(*CreateEpDevice)(OrtEpFactory *, const OrtHardwareDevice *, const OrtKeyValuePairs *,
                               const OrtKeyValuePairs *, OrtEpDevice **);
  void *unused_1[1];
  OrtStatus *(*EpGraphSupportInfo_AddNodesToFuse)(OrtEpGraphSupportInfo *, const OrtNode *const *,
                                                  size_t, const OrtNodeFusionOptions *);
  void *unused_3[2];
  OrtStatus *(*EpDevice_AddAllocatorInfo)(OrtEpDevice *, const OrtMemoryInfo *);
  const OrtMemoryDevice *(*MemoryInfo_GetMemoryDevice)(const OrtMemoryInfo *);
  const OrtMemoryDevice *(*Value_GetMemoryDevice)(const OrtValue *);
  void *unused_8[1];
  OrtMemoryInfoDeviceType (*MemoryDevice_GetDeviceType)(const OrtMemoryDevice *);
  void *unused_10[1];
  uint32_t (*MemoryDevice_GetVendorId)(const OrtMemoryDevice *);
  uint32_t (*MemoryDevice_GetDeviceId)(const OrtMemoryDevice *);
  void *unused_13[3];
  OrtStatus *(*CreateHardwareDevice)(OrtHardwareDeviceType, uint32_t, uint32_t, const char *,
                                     const OrtKeyValuePairs *, OrtHardwareDevice **);
  void (*ReleaseHardwareDevice)(OrtHardwareDevice *);
  void *unused_18[47];
  OrtStatus *(*CreateProfilingEvent)(OrtProfilingEventCategory, int32_t, int32_t, const char *,
                                     int64_t, int64_t, const char *const *, const char *const *,
                                     size_t, OrtProfilingEvent **);
  void (*ReleaseProfilingEvent)(OrtProfilingEvent *);
  void *unused_67[5];
  OrtStatus *(*ProfilingEventsContainer_AddEvents)(OrtProfilingEventsContainer *,
                                                   const OrtProfilingEvent *const *, size_t);
};

struct OrtModelEditorApi {
  void *unused_0[6];
  OrtStatus *(*CreateNode)(const char *, const char *, const char *, const char *const *, size_t,
                           const char *const *, size_t, OrtOpAttr **, size_t, OrtNode **);
};

/* ---- What we fill in ----------------------------------------------------------------------- */

struct OrtNodeFusionOptions {
  uint32_t ort_version_supported;
  bool drop_constant_initializers;
};

struct OrtAllocator {
  uint32_t version;
  void *(*Alloc)(OrtAllocator *, size_t);
  void (*Free)(OrtAllocator *, void *);
  const OrtMemoryInfo *(*Info)(const OrtAllocator *);
  void *unused_4[4];
};

struct OrtDataTransferImpl {
  uint32_t ort_version_supported;
  void (*Release)(OrtDataTransferImpl *);
  bool (*CanCopy)(const OrtDataTransferImpl *, const OrtMemoryDevice *, const OrtMemoryDevice *);
  OrtStatus *(*CopyTensors)(OrtDataTransferImpl *, const OrtValue **, OrtValue **, OrtSyncStream **,
                            size_t);
};

struct OrtNodeComputeInfo {
  uint32_t ort_version_supported;
  OrtStatus *(*CreateState)(OrtNodeComputeInfo *, OrtNodeComputeContext *, void **);
  OrtStatus *(*Compute)(OrtNodeComputeInfo *, void *, OrtKernelContext *);
  void (*ReleaseState)(OrtNodeComputeInfo *, void *);
};

struct OrtEpProfilerImpl {
  uint32_t ort_version_supported;
  void (*Release)(OrtEpProfilerImpl *);
  OrtStatus *(*StartProfiling)(OrtEpProfilerImpl *, int64_t);
  void *unused_3[2];
  OrtStatus *(*EndProfiling)(OrtEpProfilerImpl *, OrtProfilingEventsContainer *);
};

struct OrtEp {
  uint32_t ort_version_supported;
  const char *(*GetName)(const OrtEp *);
  OrtStatus *(*GetCapability)(OrtEp *, const OrtGraph *, OrtEpGraphSupportInfo *);
  OrtStatus *(*Compile)(OrtEp *, const OrtGraph **, const OrtNode **, size_t, OrtNodeComputeInfo **,
                        OrtNode **);
  void (*ReleaseNodeComputeInfos)(OrtEp *, OrtNodeComputeInfo **, size_t);
  void *unused_5[3];
  OrtStatus *(*OnRunStart)(OrtEp *, const OrtRunOptions *);
  void *unused_9[1];
  OrtStatus *(*CreateAllocator)(OrtEp *, const OrtMemoryInfo *, OrtAllocator **);
  void *unused_11[5];
  OrtStatus *(*CreateProfiler)(OrtEp *, OrtEpProfilerImpl **);
  void *unused_17[5];
};

struct OrtEpFactory {
  uint32_t ort_version_supported;
  const char *(*GetName)(const OrtEpFactory *);
  const char *(*GetVendor)(const OrtEpFactory *);
  OrtStatus *(*GetSupportedDevices)(OrtEpFactory *, const OrtHardwareDevice *const *, size_t,
                                    OrtEpDevice **, size_t, size_t *);
  OrtStatus *(*CreateEp)(OrtEpFactory *, const OrtHardwareDevice *const *,
                         const OrtKeyValuePairs *const *, size_t, const OrtSessionOptions *,
                         const OrtLogger *, OrtEp **);
  void (*ReleaseEp)(OrtEpFactory *, OrtEp *);
  uint32_t (*GetVendorId)(const OrtEpFactory *);
  const char *(*GetVersion)(const OrtEpFactory *);
  void *unused_8[1];
  OrtStatus *(*CreateAllocator)(OrtEpFactory *, const OrtMemoryInfo *, const OrtKeyValuePairs *,
                                OrtAllocator **);
  void (*ReleaseAllocator)(OrtEpFactory *, OrtAllocator *);
  OrtStatus *(*CreateDataTransfer)(OrtEpFactory *, OrtDataTransferImpl **);
  bool (*IsStreamAware)(const OrtEpFactory *);
  OrtStatus *(*CreateSyncStreamForDevice)(OrtEpFactory *, const OrtMemoryDevice *,
                                          const OrtKeyValuePairs *, OrtSyncStreamImpl **);
  void *unused_14[6];
};
