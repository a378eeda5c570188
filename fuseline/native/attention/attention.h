// The interface between a generated attention kernel and the shared driver in attention/attention.cpp:
//   result[batch][row][column] = sum over keys of weight(score[batch][row][key]) * value[batch][key][column]
// The kernel computes operands, scores and the epilogue; the driver blocks, multiplies and threads.
#pragma once
#include "runner/team.h"

namespace fl::attention {

constexpr int MOST_DOTS = ATTENTION_MAX_DOTS, MOST_SUMS = ATTENTION_MAX_SUMS;
constexpr i64 TILE_SPACING = ATTENTION_TILE_SIZE;  // elements between the tiles of two products, or of two sums' weights
constexpr i64 RESULT_SPACING = ATTENTION_RESULT_SPACING;  // rows between the results of two sums

// Part of one matrix of the batch. Each end of `inner` is a multiple of the lane count, or the matrix's own.
struct Window {
  i64 batch;
  Range outer, inner;
};

// Reads or writes tile[(outer - outer.begin) * pitch + inner - inner.begin] throughout a window.
template <class T>
using Visitor = void (*)(const i64* args, const Team& team, const Window& window, T* tile, i64 pitch);

// A matrix in memory, whose windows span its whole width.
template <class T> struct Operand {
  Visitor<T> visit;
  // If known, where most of what a row reads or writes lies, for prefetching; the rest is in bytes.
  const void* (*locate)(const i64* args, i64 batch);
  i64 stride, row_bytes;
  bool is_plain;  // whether `visit` only copies from there
};

template <class T> struct Dot {
  i64 depth;
  Operand<T> rows, keys;  // write (row, depth) and (key, depth)
};

enum Weights { SOFTMAX, SAFE_SOFTMAX, EXP };

template <class T> struct Problem {
  i64 batches, rows, keys, columns;
  i64 sharing;  // so many batches in a row have the same keys and values
  Weights weights;
  bool by_single_rows;  // scores are then by (row, key), and otherwise by (key, row)
  int dot_count;
  Dot<T> dots[MOST_DOTS];
  int sum_count;
  Operand<T> values[MOST_SUMS];  // write (key, column)
  Visitor<T> score;    // reads the products, and writes the scores over the first
  Visitor<T> factor;   // if any, finds weights in the scores' place, and writes those of each sum
  Range (*reach)(const i64* args, i64 batch, Range rows);  // outside it, positions alone mask the keys
  Visitor<T> ceiling;  // if any, writes a bound on the scores, by (row, key)
  bool ceiling_varies_by_row;
  Operand<T> results;     // reads (row, column)
  Visitor<T> statistics;  // if any, reads each row's peak, and a pitch later its total
};

template <class T> using Driver = void (*)(const Problem<T>& problem, const i64* args, const Team& team);

}  // namespace fl::attention
