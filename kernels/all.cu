// Every kernel as one translation unit, for nvcc and for the test driver. OpenCL gets the same
// headers, in this order, before each file.

#include "prelude.h"
#include "abi.h"
#include "team.h"
#include "access.h"
#include "blocks.h"
#include "tile.h"

#include "attention.cu"
#include "copy.cu"
#include "index.cu"
#include "map.cu"
#include "matmul.cu"
#include "matmul_blocks.cu"
#include "quantize.cu"
#include "rope.cu"
#include "rows.cu"

// For CUDA alone.
#include "mma.h"
#include "attention_mma.cu"
#include "matmul_mma.cu"
