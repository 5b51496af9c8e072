// Activation functions, under the names that `Activation` in ops/types.py gives them.
#pragma once
#include "common.cuh"

INLINE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + fast_exp2(-LOG2E * x)); }

INLINE float identity(float x) { return x; }
INLINE float silu(float x) { return x * sigmoid(x); }
INLINE float relu(float x) { return x < 0.0f ? 0.0f : x; }
INLINE float gelu(float x) { return 0.5f * x * (1.0f + erff(x * 0.70710678f)); }
INLINE float gelu_tanh(float x) { return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x)); }
