// This file multiplies quantized weights by many tokens. A panel of weights is unpacked into the first-level
// cache, and serves them a few at a time.
#pragma once

#include "matmul/span_sums.h"
#include "matmul/streaming.h"

constexpr int kPanelVectors = kRegisters == 32 ? 3 : 2, kPanelRows = kPanelVectors * kLanes;
using PanelPrefetcher = Prefetcher<kSecondLevel>;  // the panel needs the first

// A PanelSpan is one span of a few tiles of rows, unpacked.
template <class Arithmetic>
struct PanelSpan {
    typename Arithmetic::PanelGroup groups[Arithmetic::kGroups][kPanelVectors];
    typename Arithmetic::Units units[kPanelVectors];
};

// Unpacks one span of a tile, as one of a panel's vectors.
template <class Arithmetic>
using Unpacker = void (*)(const Matrix&, RowTile, int span, PanelSpan<Arithmetic>&, int vector,
                          PanelPrefetcher&);

template <class Type, class Arithmetic = typename Type::Arithmetic>
void unpack_to_panel(const Matrix& weights, RowTile tile, int span, PanelSpan<Arithmetic>& panel, int vector,
                     PanelPrefetcher& prefetcher) {
    struct {
        PanelSpan<Arithmetic>& panel;
        int vector;
        PanelPrefetcher prefetcher;

        INLINE void add(int number, const typename Arithmetic::Group& group) {
            prefetcher.step();
            Arithmetic::keep(group, panel.groups[number][vector]);
        }
        INLINE void finish(const typename Arithmetic::Units& units) { panel.units[vector] = units; }
    } writer{panel, vector, prefetcher};
    Type::unpack(weights, tile, span, writer);
    prefetcher = writer.prefetcher;
}

// One copy of these serves all types with the same arithmetic.
template <class Arithmetic>
struct Panels {
    static void multiply(Unpacker<Arithmetic>, const Matrix&, Range rows, const Activations&, Tokens, Output);
    static void expand_row(Unpacker<Arithmetic>, const Matrix&, int row, float* out);
};
