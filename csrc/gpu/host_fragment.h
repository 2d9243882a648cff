// The matrix primitives of a GPU back end, as a host compiler sees them. The emulator defines them.
#pragma once

namespace bt::gpu {

// Where a lane's first element is, and the xor that leads to the lane that is four columns along.
int fragment_row(Place at);
int fragment_column(Place at);
int far_row_mate();

// The lane that has this element of a quarter.
int lane_holding(int row, int column);

// Whether each quarter of a right operand is held transposed.
bool mma_transposes_right();

// sums += left right. All lanes make the call together.
template <typename T>
void mma(Place at, Sums& sums, Fragment<T> left, RightFragment<T> right);

// PTX's ldmatrix, for halves, where the back end has it. Lane l names row l % 8 of quarter l / 8, as 16 aligned bytes
// of shared memory.
bool has_load_matrices();
void load_matrices(u32* pairs, const void* row, bool transposed);

// Starts to copy 16 aligned bytes to shared memory, or to write zeros if they are not `present`. The target is
// undefined until this thread has called await_copies(), and for the others until a barrier after that.
void copy_async(void* to, const void* from, bool present);
void await_copies();

// Announces an access to shared memory, as touch() does one to global memory.
void touch_shared(const void* address, int bytes);

}  // namespace bt::gpu
