//! What the host uses a weight for, going by its name. The names are those of commit 97d2990's models.

use crate::Checkpoint;

/// How the names end of its embedding tables.
const TABLES: &str = "embed embed_tokens token_embd shared pos_embed relative_attention_bias attn_rel_b addition_t_embedding embed_image_indicator";

/// How the names end of the weights that a model uses by itself.
const BARE: &str = "token_embedding position_embedding cond_type_embedding router text_projection";

/// What holds OpenCLIP's blocks. The host renames their weights and biases, and no scale beside them.
const OPEN_CLIP_BLOCKS: &str = ".transformer.resblocks.";

/// A tensor that marks an architecture, and how the names end of the linear layers that it holds in F32.
const FORCED_TO_F32: [(&str, &str); 4] = [
    ("lq_proj.latent_proj.0.weight", "t_embedder.mlp.0 t_embedder.mlp.2"),
    ("cap_embedder.0.weight", "final_layer.linear all_final_layer.2-1.linear"),
    ("patchify_proj.weight", "linear_1 linear_2 patchify_proj audio_patchify_proj proj_out audio_proj_out"),
    ("video_patch_proj.weight", "proj_in proj_out video_out audio_out video_patch_proj audio_patch_proj"),
];

/// A tensor that marks an architecture, and how the name ends of the layer that gives its feed-forward width.
const MEASURED: [(&str, &str); 3] = [
    ("embed_tokens.weight", "layers.0.mlp.gate_proj"),
    ("blk.0.attn_output.weight", "blk.0.ffn_gate"),
    ("lq_proj.latent_proj.0.weight", "patch_blocks.0.mlp_x.w1"),
];

/// Only a plain linear layer can be INT8 in both generations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Linear,
    LinearInF32,
    /// The older host takes a width from the last tensor whose name contains this weight's, which would be its scale.
    Measured,
    Table,
    /// No scale or descriptor is applied to it.
    Bare,
}

/// The ends of the names in a checkpoint that are no plain linear layers.
pub struct Roles(Vec<(&'static str, Role)>);

impl Roles {
    pub fn of(checkpoint: &Checkpoint) -> Self {
        let marked = |lists: &'static [(&str, &str)], role| {
            lists
                .iter()
                .filter(|(marker, _)| has_marker(checkpoint, marker))
                .map(move |(_, ends)| (*ends, role))
        };
        let lists = marked(&FORCED_TO_F32, Role::LinearInF32).chain(marked(&MEASURED, Role::Measured));
        let lists = lists.chain([(TABLES, Role::Table), (BARE, Role::Bare)]);
        Self(lists.flat_map(|(ends, role)| ends.split(' ').map(move |end| (end, role))).collect())
    }

    pub fn of_layer(&self, layer: &str) -> Role {
        if layer.contains(OPEN_CLIP_BLOCKS) {
            return Role::Bare;
        }
        self.0.iter().find(|(end, _)| ends_with_parts(layer, end)).map_or(Role::Linear, |&(_, role)| role)
    }
}

pub fn has_marker(checkpoint: &Checkpoint, marker: &str) -> bool {
    checkpoint.tensors().any(|tensor| ends_with_parts(&tensor.name, marker))
}

pub fn ends_with_parts(name: &str, end: &str) -> bool {
    name.strip_suffix(end).is_some_and(|start| start.is_empty() || start.ends_with('.'))
}
