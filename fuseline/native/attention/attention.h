// The problem that a generated attention kernel gives to the driver in attention/attention.cpp:
//   result[batch][row][column] = sum over keys of weight(score[batch][row][key]) * value[batch][key][column]
// The kernel computes operands, scores and the epilogue. The driver blocks, multiplies and threads.
#pragma once
#include "driver/driver.h"

namespace fl::attention {

// A matrix whose blocks span its whole width.
template <class T> struct Operand {
  Callback<T> visit;
  Place place;    // of most of what `visit` reads or writes, if that is contiguous along each row
  bool is_plain;  // whether `visit` only copies from there
};

template <class T> struct Dot {
  i64 depth;
  Operand<T> rows, keys;  // write (row, depth) and (key, depth)
  T most_norms;           // with FL_ROUNDS, the largest product of the norms of a row and a key that are rounded
};

enum Weights { SOFTMAX, SAFE_SOFTMAX, EXP };

template <class T> struct Problem {
  i64 batches, rows, keys, columns;
  i64 sharing;  // so many batches in a row have the same keys and values
  Weights weights;
  bool by_single_rows;  // scores are then by (row, key), and otherwise by (key, row)
  int first_product;    // the matrix that holds it, 0 or 1
  int dot_count;
  Dot<T> dots[ATTENTION_MAX_DOTS];
  int sum_count;
  Operand<T> values[ATTENTION_MAX_SUMS];  // write (key, column)
  Callback<T> score;   // reads a matrix for each product, and writes the scores in matrix 0
  Callback<T> factor;  // if any, finds weights in the scores' place, and writes a matrix for each sum
  Range (*reach)(const i64* args, i64 batch, Range rows);  // outside it, positions alone mask the keys
  Callback<T> ceiling;  // if any, writes a bound on the scores, by (row, key)
  bool ceiling_varies_by_row;
  Operand<T> results;      // reads (row, column), with a matrix for each sum
  Callback<T> statistics;  // if any, reads a matrix of the rows' peaks, and one of their totals
};

}  // namespace fl::attention
