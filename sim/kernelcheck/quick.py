"""The cases of `--quick`. Between them they catch nearly every mistake that has been planted."""

_IDS = """
big-pool-mixed-d64-b16 big-pool-ungrouped-d96-b32 blocks-ahead-d64-b16 decode-edges-d32-b16 draft-edges-d32-b16
every-keyword-drafts-d32-b16 group-128-2-decodes-d32-b16 group-20-1-decodes-d32-b16 group-48-1-d32-b16
group-48-2-decodes-d32-b16 heads-20-4-d32-b8 k-scale-drafts-d32-b16 mixed-d192-b16 mixed-nan-d64-b16 mla-d192-b16
mla-d576-b16 mla-scales-d576-b16 one-token-chunks-d64-b16 one-token-d64-b16 padded-rows-mixed-d64-b16
padding-decodes-d80-b16 padding-mixed-d64-b16 paths-all-low-decodes-d80-b16 paths-all-low-ungrouped-d96-b32
paths-chunk-d96-b32 paths-crowd-d32-b16 paths-decodes-d80-b16 paths-long-decodes-d32-b16 paths-sharp-drafts-d32-b16
paths-ungrouped-d96-b32 pool-70000-d16-b4 scales-long-d32-b64 scales-mixed-d64-b16 scales-ungrouped-d96-b32
scores-all-very-low-d64-b16 scores-faint-d64-b16 scores-huge-d64-b16 sinks-all-high-decodes-d80-b16
sinks-below-all-mixed-d64-b16 sinks-mixed-d64-b16 softcap-3-mixed-d64-b16 softcap-3-ungrouped-d96-b32
softcap-30-decodes-d80-b16 softcap-all-low-drafts-d32-b16 softcap-huge-mixed-d64-b16 softcap-scales-decodes-d80-b16
softcap-sinks-drafts-d32-b16 strided-gaps-mixed-d64-b16 strided-permuted-decodes-d80-b16
strided-permuted-ungrouped-d96-b32 v-scale-drafts-d32-b16 window-1-mixed-d64-b16 window-1024-d32-b64
window-40-chunk-d96-b32 window-40-ungrouped-d96-b32 window-5-mixed-d64-b16 window-66-tiles-d32-b16
window-all-very-low-mixed-d64-b16 window-edges-chunks-d32-b16 window-freed-decodes-d80-b16
window-freed-edges-decodes-d32-b8 window-freed-edges-few-d32-b16 window-freed-mixed-d64-b16
window-sinks-drafts-d32-b16
mla-scales-d192-b16 window-5-ungrouped-d96-b32
"""
QUICK = frozenset(_IDS.split())
