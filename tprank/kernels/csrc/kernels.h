/* What the binding hands to a kernel. The binding has checked every shape and index; kernels check nothing. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    PANEL = 16,      /* outputs in a weight panel, and tokens in a KV page */
    MAX_ROWS = 6,    /* rows in a register tile */
    LINE_BYTES = 64, /* four for each output of a panel */
    GROUP = 32,      /* inputs whose codes lie together, and the fewest that have a float scale */
    HALF_GROUP = 16,
    BLOCK = 64,      /* inputs that are rotated together */
    WIDE_SPAN = 4,   /* groups to a scale, of rotated weights and of the activations that they meet */
    WIDE_GROUP = WIDE_SPAN * GROUP,
    ZERO_STEPS = 16, /* a zero point is stored in these fractions of a code */
    STRETCH = 1024,  /* logits whose weights are summed together */
    MAX_EXPERTS = 4096,
    MAX_SELECTED = 65536, /* positions that a row of sparse attention sees */
};

/* PAIRS is two bfloat16 in 32 bits, the even input in the low half: the form of bfloat16 weights. FLOAT8_PAIRS is
   the same of two E4M3 in 16 bits. EXPONENT is E8M0: a power of two. SCALED_BYTES are the int8 of a KV cache. */
typedef enum { FLOAT32, FLOAT16, BFLOAT16, PAIRS, FLOAT8_PAIRS, EXPONENT, SCALED_BYTES } dtype;
typedef enum { INT8, INT4, INT5, INT6, FLOAT4 } coding;
typedef enum { IDENTITY, SILU, GELU, GELU_TANH, RELU, QUICK_GELU, TANH, SIGMOID, RELU_SQUARED, ACTIVATIONS } activation;

static inline ptrdiff_t size_of(dtype type) {
    return type == FLOAT32 || type == PAIRS ? 4 : type == EXPONENT || type == SCALED_BYTES ? 1 : 2;
}
static inline bool in_pairs(dtype type) { return type == PAIRS || type == FLOAT8_PAIRS; }
static inline ptrdiff_t min(ptrdiff_t a, ptrdiff_t b) { return a < b ? a : b; }
static inline ptrdiff_t max(ptrdiff_t a, ptrdiff_t b) { return a > b ? a : b; }
static inline ptrdiff_t ceil_div(ptrdiff_t a, ptrdiff_t b) { return (a + b - 1) / b; }
static inline ptrdiff_t groups_held(ptrdiff_t depth, bool rotated) {
    return rotated ? ceil_div(depth, BLOCK) * (BLOCK / GROUP) : ceil_div(depth, GROUP);
}

typedef struct {
    float *data;
    ptrdiff_t rows, columns, stride; /* the stride is in floats */
} matrix;

/* A page for each head and block. Strides are in bytes. */
typedef struct {
    char *data;
    ptrdiff_t head_stride, block_stride;
} page_array;

static inline char *page_at(page_array pages, ptrdiff_t head, ptrdiff_t block) {
    return pages.data + head * pages.head_stride + block * pages.block_stride;
}

/* One layer's pages. `padded` is `dim` rounded up to whole panels. */
typedef struct {
    page_array keys;   /* each [dim][PANEL]; data is NULL in a latent cache, whose values are its keys too */
    page_array values; /* each [PANEL][padded] */
    page_array key_scales, value_scales; /* each [PANEL] floats, beside SCALED_BYTES */
    dtype type;
    ptrdiff_t heads, blocks, dim, padded;
} kv_cache;

/* What makes a matmul a grouped one. Its panels are those of one expert after another's. */
typedef struct {
    const int32_t *chosen;  /* [out.rows]: each visit's expert; NULL in a plain matmul */
    const int32_t *columns; /* [experts][2]: where the outputs that are here of an expert begin and end */
    ptrdiff_t experts;
    float limit; /* of a clamped gate; 0 for none */
} visits_args;

/* What makes PAIRS compressed ones, as compressed.h describes them. A position counts its panel's weights as PAIRS. */
typedef struct {
    int32_t offset, first; /* of a panel's exponents, in place; and of its exceptions, in the list */
} panel_entry;

typedef struct {
    int32_t position, bits;
} exception;

typedef struct {
    const panel_entry *index;    /* [panels + 1]; NULL beside plain weights */
    const exception *exceptions; /* [count], by panel and position */
    ptrdiff_t count;
} compression;

typedef struct {
    char *pairs;           /* [panels][lines][PANEL], whose first three quarters become the blocks */
    panel_entry *index;    /* [panels + 1] */
    exception *exceptions; /* [room] */
    ptrdiff_t panels, lines, room;
    ptrdiff_t first; /* the kernel's own */
    bool fits;       /* a result: whether the exceptions do. If not, the pairs are left as they are */
} compress_args;

typedef struct {
    matrix out, x;
    const char *weights; /* [panels][lines][PANEL]: a line for each of x's columns, or for each pair of them */
    ptrdiff_t weight_bytes;
    dtype type;
    bool rounds; /* x, to bfloat16; only beside weights in pairs */
    ptrdiff_t panels;
    const float *bias; /* [panels * PANEL], or NULL */
    activation activation;
    bool gated;
    const char *scales; /* [panels][groups / span][PANEL]: of codes, and as float32 of FLOAT8_PAIRS; else NULL */
    ptrdiff_t span;     /* groups that share a scale */
    visits_args visits;
    compression compression;
} matmul_args;

/* Python's `QuantisedPanels`. What that lacks is NULL. */
typedef struct {
    matmul_args matmul; /* its weights are the codes, and its type is their scales' */
    coding coding;
    const uint8_t *zeros;
    const char *minima;
    const int8_t *sub_scales, *sub_minima;
    const uint16_t *grids;
    const int32_t *order;
    bool rotated;
} quantised_args;

typedef struct {
    int8_t *codes;       /* [rows][groups][GROUP] */
    uint16_t *scales;    /* bfloat16, [rows][groups / WIDE_SPAN] */
    uint16_t *grids;     /* [rows][groups] for 4 bits; NULL for 8 */
    const char *weights; /* [rows][depth] */
    dtype type;
    ptrdiff_t rows, groups, depth;
    _Atomic bool not_finite;
} quantise_args;

typedef struct {
    matrix out, x;
    bool transposed;
} hadamard_args;

typedef struct {
    matrix out, x;
    const float *weight, *bias; /* [width]; the bias may be NULL */
    ptrdiff_t width;
    float epsilon;
    bool centered;
} norm_args;

typedef struct {
    matrix out, x, y; /* y.data may be NULL */
    float scale;
} scale_add_args;

typedef struct {
    matrix out, x;
    const int32_t *rows; /* [out.rows], of x */
} take_rows_args;

typedef struct {
    matrix out, x, gates;
    activation activation;
} gate_args;

/* One layer's recurrent states, and which of them each row has. */
typedef struct {
    float *data; /* [count][...] */
    ptrdiff_t count;
    const int32_t *positions; /* [rows]: at 0 a state starts from zeros */
    const int32_t *slots;     /* [rows]: the state that the row moves on */
    const int32_t *saves;     /* [rows]: where a copy of it then goes, or -1 */
} state_rows;

typedef struct {
    matrix out, x;
    const float *weights, *bias; /* [taps][columns], the oldest first; [columns] or NULL */
    ptrdiff_t taps;
    activation activation;
    state_rows states; /* each is [taps - 1][columns] */
} convolve_args;

enum { RATE, STEP_BIAS, LEAST_STEP, MOST_STEP, SKIP, SCAN_CONSTANTS };

typedef struct {
    matrix out, queries, keys, values;
    matrix steps, betas;     /* [rows][heads]; betas.data is NULL without the delta rule */
    const float *constants;  /* [heads][SCAN_CONSTANTS] */
    ptrdiff_t group, offset; /* head h reads the query and the key (h + offset) / group */
    ptrdiff_t key_dim, value_dim;
    state_rows states; /* each is [heads][key_dim][value_dim] */
} scan_args;

typedef struct {
    matrix weights, logits;            /* [rows][k], and [rows][experts] */
    int32_t *chosen;                   /* [rows][k] */
    const float *bias, *expert_scales; /* each [experts], or NULL */
    bool sigmoid, normalise;
    ptrdiff_t groups, top_groups;
    float scale;
} route_args;

typedef struct {
    matrix out, x, weights, y; /* x has a row for each of the weights; y.data may be NULL */
} weighted_sum_args;

/* `Kernels.add_lora` has the layout. */
typedef struct {
    matrix out, x;
    const char *weights;
    dtype type;                             /* PAIRS or FLOAT32 */
    const int32_t *ranks, *widths, *chosen; /* [adapters][parts]; [parts]; [rows], or NULL for adapter 0 */
    ptrdiff_t adapters, parts, lines;
    matrix sums; /* of a gate and an up; sums.data may be NULL */
    activation activation;
} lora_args;

static inline ptrdiff_t lora_rank(const lora_args *args, ptrdiff_t adapter) {
    ptrdiff_t rank = 0;
    for (ptrdiff_t part = 0; part < args->parts; part++) rank += args->ranks[adapter * args->parts + part];
    return rank;
}

static inline ptrdiff_t lora_lines(const lora_args *args, ptrdiff_t adapter) {
    ptrdiff_t lines = ceil_div(lora_rank(args, adapter), PANEL) * ceil_div(args->x.columns, 2);
    for (ptrdiff_t part = 0; part < args->parts; part++)
        lines += ceil_div(args->widths[part], PANEL) * (args->ranks[adapter * args->parts + part] / 2);
    return lines;
}

/* Python's `Draw`. */
typedef struct {
    double row, temperature, top_k, top_p, min_p, uniform;
} draw;

typedef struct {
    float *tokens; /* [count] */
    matrix logits;
    const draw *draws; /* [count] */
    ptrdiff_t count;
    float *scratch; /* the kernel's own */
} sample_args;

typedef struct {
    float *out;
    const float *logits;
    ptrdiff_t count;
    bool finite; /* a result: whether the largest logit is, and none is NaN */
} log_softmax_args;

typedef struct {
    int32_t *ids; /* [wanted] */
    const float *scores;
    ptrdiff_t wanted, count;
} top_k_args;

/* Row t of `out` gets the weights of output ids[t] - first, if that is one of the `count`. */
typedef struct {
    matrix out;
    const int32_t *ids;
    ptrdiff_t first, count, lines;
    quantised_args table; /* of which only the weights count; without scales they are floats */
} look_up_args;

typedef struct {
    char *panels;           /* [panels][depth][PANEL] items */
    const char *rows;       /* [count][depth] items */
    const int32_t *outputs; /* [count]: where each row goes */
    ptrdiff_t count, depth, item_bytes;
} pack_args;

typedef struct {
    matrix qkv;           /* a row: query heads, then key heads, then value heads unless the cache is latent */
    matrix rotation;      /* a row: up to dim / 2 cosines, then as many sines; data is NULL without rope */
    const int32_t *slots; /* [rows]: block * PANEL + offset in the block */
    kv_cache cache;
    _Atomic bool overflowed;
} store_args;

typedef struct {
    matrix out, queries;
    kv_cache cache;
    const int32_t *positions, *sequences; /* [rows] */
    const int32_t *tables;                /* [table_count][table_width] */
    ptrdiff_t table_count, table_width;
    ptrdiff_t group, offset; /* query head h reads KV head (h + offset) / group */
    ptrdiff_t window;        /* a row sees this many positions, itself included; 0 for all */
    float scale, softcap;    /* a softcap of 0 is none */
    matrix bias;             /* [query heads][columns]; data is NULL without one */
    const int32_t *shifts;   /* [rows]: a row's position p is column p + shift of the bias */
    const float *sinks;      /* [query heads]: the score of a further position, whose value is 0; or NULL */
    ptrdiff_t first;         /* a row sees no earlier position than this, unless it is its own */
} attention_args;

/* Rows of sparse attention, over a latent cache of one head. The rest is as in `attention_args`. */
typedef struct {
    matrix selection; /* a row: its positions, ascending */
    matrix queries;
    kv_cache cache;
    const int32_t *positions, *sequences, *tables;
    ptrdiff_t table_count, table_width, first;
} selection_args;

typedef struct {
    selection_args rows;
    matrix weights; /* [rows][heads] */
} select_args;

typedef struct {
    selection_args rows;
    matrix out;
    float scale;
    kv_cache gathered; /* room for one row's selection, as keys and values */
} attend_selected_args;

/* One instruction set's kernels. False means that one could not get its scratch memory. */
typedef struct {
    const char *name;
    bool (*matmul)(matmul_args *);
    bool (*matmul_quantised)(quantised_args *);
    void (*quantise)(quantise_args *);
    void (*hadamard)(hadamard_args *);
    void (*pack)(pack_args *);
    void (*compress)(compress_args *);
    void (*look_up)(look_up_args *);
    void (*norm)(norm_args *);
    void (*scale_add)(scale_add_args *);
    void (*gate)(gate_args *);
    void (*convolve)(convolve_args *);
    bool (*scan)(scan_args *);
    void (*route)(route_args *);
    void (*weighted_sum)(weighted_sum_args *);
    void (*store)(store_args *);
    bool (*attend)(attention_args *);
    bool (*select)(select_args *);
    bool (*attend_selected)(attend_selected_args *);
    bool (*sample)(sample_args *);
    bool (*log_softmax)(log_softmax_args *);
    bool (*top_k)(top_k_args *);
    bool (*add_lora)(lora_args *);
} kernel_set;

extern const kernel_set portable_set;

/* The address of a set that was left out, or that an old compiler can't build, is NULL. */
extern __attribute__((weak)) const kernel_set avx2_set, avxvnni_set, avx512_set, avx512vnni_set, avx512bf16_set;
extern __attribute__((weak)) const kernel_set amx_set, neon_set, neondot_set, neoni8mm_set;
