# DN4 trained on FGSM-perturbed queries too, with the task-conditioned distance. Not run at full scale.
# The paper's weights: kld, tcd or skl at 2.0 with "fgsm"; kld or tcd at 0.1, or skl at 0.01, with "pgd".
_base_ = "_base_/fewshot.py"

model = dict(method=dict(type="DN4", neighbours=3), defence=dict(attack="fgsm", tcd=2.0))
evaluator = dict(epsilons=[0.003, 0.007, 0.01])
lr_schedule = dict(milestone_steps=[100_000], gamma=0.1)
train_cfg = dict(max_iters=200_000)
