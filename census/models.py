"""The models whose own template and architecture are both known, and the verdict on each."""

from collections.abc import Collection

from msgspec import Struct

from census.trials import Report


class KnownModel(Struct, frozen=True):
    repository: str
    template: str  # TRL's copy of the repository's own
    architecture: str

    def verdict(self, template: Report, architectures: Collection[str]) -> str:
        if self.architecture not in architectures:
            return "not in vLLM"
        return "right" if template.verdict == "exact" else template.verdict


# Model-labelled, from the README beside TRL's templates and from vLLM's lists of models.
_TABLE = """
allenai/Olmo-3-32B-Think              olmo3_think_v3     Olmo3ForCausalLM
allenai/Olmo-3-7B-Instruct            olmo3_instruct     Olmo3ForCausalLM
deepseek-ai/DeepSeek-R1               deepseekv3         DeepseekV3ForCausalLM
deepseek-ai/DeepSeek-V3               deepseekv3_v3      DeepseekV3ForCausalLM
deepseek-ai/DeepSeek-V3.1             deepseekv3_v5      DeepseekV3ForCausalLM
deepseek-ai/DeepSeek-V3.2-Exp         deepseekv3_v6      DeepseekV32ForCausalLM
deepseek-ai/DeepSeek-V4.1-Flash       deepseekv4_1_flash DeepseekV41ForCausalLM
google/gemma-2-2b-it                  gemma              Gemma2ForCausalLM
google/gemma-3-27b-it                 gemma3             Gemma3ForConditionalGeneration
google/gemma-4-12B-it                 gemma4_v10         Gemma4UnifiedForConditionalGeneration
google/gemma-4-E2B-it                 gemma4_v5          Gemma4ForConditionalGeneration
HuggingFaceM4/Idefics3-8B-Llama3      idefics3           Idefics3ForConditionalGeneration
HuggingFaceTB/SmolVLM2-2.2B-Instruct  smolvlm_v2         SmolVLMForConditionalGeneration
LiquidAI/LFM2-1.2B                    lfm2_v2            Lfm2ForCausalLM
llava-hf/llava-v1.6-mistral-7b-hf     llava_next         LlavaNextForConditionalGeneration
meta-llama/Llama-3.1-8B-Instruct      llama3_1           LlamaForCausalLM
meta-llama/Llama-3.2-1B-Instruct      llama3_2           LlamaForCausalLM
meta-models/Muse-Glimmer-30B          muse_glimmer_v2    MuseGlimmerForConditionalGeneration
meta-models/Muse-Spark-Open-816B-A42B muse_spark_v3      MuseSparkForConditionalGeneration
microsoft/Phi-3-mini-4k-instruct      phi3               Phi3ForCausalLM
microsoft/phi-4                       phi4               Phi3ForCausalLM
microsoft/Phi-4-mini-instruct         phi4_mini          Phi3ForCausalLM
mistralai/Mistral-7B-Instruct-v0.1    mistral_v2         MistralForCausalLM
mistralai/Mixtral-8x7B-Instruct-v0.1  mistral_v2         MixtralForCausalLM
openai/gpt-oss-20b                    gptoss             GptOssForCausalLM
poolside/Laguna-XS.2                  laguna             LagunaForCausalLM
Qwen/Qwen2-7B-Instruct                qwen2              Qwen2ForCausalLM
Qwen/Qwen2.5-1.5B-Instruct            qwen2_5            Qwen2ForCausalLM
Qwen/Qwen2.5-VL-3B-Instruct           qwen2_5_vl         Qwen2_5_VLForConditionalGeneration
Qwen/Qwen3-8B                         qwen3              Qwen3ForCausalLM
Qwen/Qwen3-VL-4B-Instruct             qwen3_vl           Qwen3VLForConditionalGeneration
Qwen/Qwen3.5-0.8B                     qwen3_5_nothink    Qwen3_5ForConditionalGeneration
Qwen/Qwen3.5-35B-A3B                  qwen3_5_think      Qwen3_5MoeForConditionalGeneration
zai-org/GLM-4.5                       glm4moe            Glm4MoeForCausalLM
zai-org/GLM-4.7-Flash                 glm4_7             Glm4MoeLiteForCausalLM
zai-org/GLM-5                         glm5               GlmMoeDsaForCausalLM
zai-org/GLM-5.3-Flash                 glm5_3_flash       Glm5NextForConditionalGeneration
"""
MODELS = [KnownModel(*line.split()) for line in _TABLE.strip().splitlines()]
