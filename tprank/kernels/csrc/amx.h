/* The tile of rotated 8-bit codes on Intel's AMX: up to 32 rows times two panels.

   16 lines of a panel are already a matrix as AMX takes it. Its sums are the same exact integers as `multiply_bytes`
   finds, and they are scaled in the same order, so the bits are the same too. */
#pragma once

#include "integer_tile.h"

enum {
    AMX_HEIGHT = 16,          /* rows of a tile register */
    AMX_ROWS = 2 * AMX_HEIGHT,
    AMX_GROUP_BYTES = 3 * 64, /* of a rotated_group, so that its codes are aligned */
};

#if defined(SET_AVX512BF16) && __has_include(<amxint8intrin.h>)
#define WITH_AMX __attribute__((target("amx-tile,amx-int8")))
#endif

#ifdef WITH_AMX

/* Registers 0 to 3 have the sums, 4 and 5 the rows, and 6 and 7 the panels. Each thread has a configuration. */
static WITH_AMX void configure_tiles(void) {
    static const struct {
        uint8_t palette, reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } config = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    _tile_loadconfig(&config);
}

/* The system needn't save released registers at every switch of tasks. */
static WITH_AMX void release_tiles(void) { _tile_release(); }

/* Fills in the pass's codes of this group, at which it stands. */
INLINE void expand_codes(const panel_pass *pass, int panels, ptrdiff_t group) {
    UNROLLED for (int p = 0; p < panels; p++, group += pass->groups) {
        const uint16_t *grids = pass->args->grids + (pass->panel * pass->groups + group) * PANEL;
        fetch(grids + pass->panels_ahead * pass->groups * PANEL);
        expand_group((char *)pass->codes + p * pass->panel_bytes, pass->nibbles + group * 4 * LINE_BYTES, grids);
    }
}

/* It reads whole registers of rows, so up to AMX_ROWS groups beyond x. A lone panel is taken twice. */
static WITH_AMX void amx_tile(int rows, int panels, const panel_pass *given, float *products) {
    panel_pass pass = *given;
    const ptrdiff_t second = (panels - 1) * pass.panel_bytes;
    _Alignas(64) int32_t sums[AMX_ROWS][2 * PANEL];
    for (int r = 0; r < rows; r++) memset(products + r * GROUP_COLUMNS, 0, panels * PANEL * sizeof(float));
    for (ptrdiff_t group = 0; group < pass.groups; group += WIDE_SPAN, pass.x += rows * AMX_GROUP_BYTES) {
        _tile_zero(0); _tile_zero(1); _tile_zero(2); _tile_zero(3);
        for (ptrdiff_t g = group; g < min(group + WIDE_SPAN, pass.groups); g += BLOCK / GROUP) {
            for (int i = 0; i < BLOCK / GROUP; i++, pass.codes += 8 * LINE_BYTES)
                if (pass.nibbles) expand_codes(&pass, panels, g + i);
            for (int line = 0; line < panels * BLOCK / 4; line++, pass.ahead += pass.ahead_step) fetch(pass.ahead);
            const char *x = pass.x + (g - group) * GROUP, *codes = pass.codes - BLOCK * PANEL;
            __asm__ volatile("" : : : "memory"); /* GCC doesn't know that a tile is loaded from memory */
            _tile_loadd(6, codes, LINE_BYTES); _tile_loadd(7, codes + second, LINE_BYTES);
            _tile_loadd(4, x, AMX_GROUP_BYTES);
            _tile_dpbsud(0, 4, 6); _tile_dpbsud(1, 4, 7);
            if (rows <= AMX_HEIGHT) continue;
            _tile_loadd(5, x + AMX_HEIGHT * AMX_GROUP_BYTES, AMX_GROUP_BYTES);
            _tile_dpbsud(2, 5, 6); _tile_dpbsud(3, 5, 7);
        }
        _tile_stored(0, sums[0], sizeof *sums); _tile_stored(1, sums[0] + PANEL, sizeof *sums);
        if (rows > AMX_HEIGHT) {
            _tile_stored(2, sums[AMX_HEIGHT], sizeof *sums); _tile_stored(3, sums[AMX_HEIGHT] + PANEL, sizeof *sums);
        }
        for (int v = 0; v < panels * PANEL_VECS; v++) {
            const vec scale = wide_scales(&pass, group, v);
            for (int r = 0; r < rows; r++) {
                const rotated_group *own = (const rotated_group *)(pass.x + r * AMX_GROUP_BYTES);
                const vec product = to_floats((ints)load(sums[r] + v * LANES) + own->offset);
                float *to = products + r * GROUP_COLUMNS + v * LANES;
                store(to, multiply_add(product, scale * own->scale, load(to)));
            }
        }
    }
}

#else

static void configure_tiles(void) {}
static void release_tiles(void) {}
static tile_function *const amx_tile = NULL;

#endif
