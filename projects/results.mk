# `make result-NAME DATA=FOLDER` trains one run of docs/results.md into runs/NAME and ablates it. FOLDER holds
# voc2007, bccd and stock_r18. A run that was stopped continues. Use -j with OMP_NUM_THREADS=1 for one a core.
VOC = --data "$(DATA)/voc2007"
BCCD = --data "$(DATA)/bccd"
STOCK = --config "$(DATA)/stock_r18/config.yaml" --weights "$(DATA)/stock_r18/model_final.pth"

EDGES = MODEL.SOFTER_IOU.IOU.HEAD edges MODEL.SOFTER_IOU.IOU.BOXES_PER_IMAGE 32 MODEL.SOFTER_IOU.IOU.COPY_IOU 1 \
	MODEL.SOFTER_IOU.SOLVER.IOU_MUON False MODEL.SOFTER_IOU.PRECISION float32
JOINT_EDGES = $(EDGES) MODEL.SOFTER_IOU.IOU.FEATURE_GRADIENT 1.0 MODEL.SOFTER_IOU.SOLVER.IOU_LR_FACTOR 4 \
	MODEL.BACKBONE.NAME build_resnet_fpn_backbone

RUN_voc = --config r18_cpu $(VOC)
RUN_voc_edges = $(RUN_voc) $(JOINT_EDGES)
RUN_added = $(STOCK) --freeze-detector $(VOC)
RUN_added_edges = $(RUN_added) $(EDGES) MODEL.SOFTER_IOU.SOLVER.IOU_LR_FACTOR 2 SOLVER.MAX_ITER 1200 SOLVER.AMP.ENABLED False
RUN_added_roialign = $(RUN_added_edges) MODEL.SOFTER_IOU.IOU.POOLER_TYPE ROIAlignV2
RUN_added_roipool = $(RUN_added_edges) MODEL.SOFTER_IOU.IOU.POOLER_TYPE ROIPool
R50 = --config r18_baseline $(VOC) MODEL.RESNETS.DEPTH 50 MODEL.RESNETS.RES2_OUT_CHANNELS 256
RUN_r50_heads = $(R50) --weights runs/r50_start.pth MODEL.BACKBONE.FREEZE_AT 5 SOLVER.BASE_LR 0.0005 \
	SOLVER.WARMUP_ITERS 50 SOLVER.MAX_ITER 1600 MODEL.SOFTER_IOU.SOLVER.DECAY_FROM 0.3
RUN_r50 = $(R50) --weights runs/r50_heads/model_final.pth MODEL.BACKBONE.FREEZE_AT 4 SOLVER.BASE_LR 0.0003 \
	SOLVER.WARMUP_ITERS 30 SOLVER.MAX_ITER 1100 MODEL.SOFTER_IOU.SOLVER.DECAY_FROM 0.2 SEED 1
RUN_r50_added = --config runs/r50 --weights runs/r50/model_final.pth --freeze-detector $(VOC) \
	MODEL.SOFTER_IOU.IOU.ENABLED True SOLVER.MAX_ITER 700
RUN_bccd = --config r18_cpu $(BCCD) SOLVER.MAX_ITER 1000
RUN_bccd_edges = $(RUN_bccd) $(JOINT_EDGES)
RUN_bccd_baseline = --config r18_baseline $(BCCD) SOLVER.MAX_ITER 1000
RUN_bccd_added = --config runs/bccd_baseline --weights runs/bccd_baseline/model_final.pth --freeze-detector $(BCCD) \
	MODEL.SOFTER_IOU.IOU.ENABLED True SOLVER.MAX_ITER 1200

# One series on a second seed, in which each run differs from `baseline` in its heads and losses alone.
SERIES = $(VOC) SEED 1
RUN_baseline = --config r18_baseline $(SERIES)
RUN_both = --config r18_cpu $(SERIES)
RUN_both_edges = $(RUN_both) $(JOINT_EDGES)
RUN_kl_absval = --config projects/SofterNMS/absval.yaml $(SERIES)
RUN_kl_log_var = --config projects/SofterNMS/log_var.yaml $(SERIES)
RUN_iou_paper = --config projects/IoUNet/paper.yaml $(SERIES)
RUN_cascade = --config r18_cascade $(SERIES)

.PRECIOUS: runs/%/model_final.pth
.PHONY: result-standalone result-detr

runs/%/model_final.pth: | $(ENV)
	$(if $(and $(DATA),$(RUN_$*)),,$(error Give DATA=FOLDER and a name from projects/results.mk))
	"$(BIN)/softer-iou" train $(RUN_$*) --output runs/$* --resume

runs/bccd_added/model_final.pth: runs/bccd_baseline/model_final.pth
runs/r50_added/model_final.pth: runs/r50/model_final.pth
runs/r50/model_final.pth: runs/r50_heads/model_final.pth
runs/r50_heads/model_final.pth: runs/r50_start.pth

runs/r50_start.pth: | $(ENV)
	"$(BIN)/python" benchmarks/r50_start.py "$(DATA)/stock_r18" "$(DATA)/voc2007" $@

result-detr: $(ENV)
	"$(BIN)/softer-iou" fit --model hf:facebook/detr-resnet-50 --input-size 480 --max-images 2000 $(VOC) \
		--output runs/detr

# The corrector alone, on the own boxes of a frozen run's detector.
boxes-%: $(ENV)
	"$(BIN)/python" benchmarks/own_boxes.py runs/$* runs/$*.npz $(if $(filter-out bccd%,$*),--train-images 1500)
	"$(BIN)/softer-iou" fit --detections runs/$*.npz $(if $(filter bccd%,$*),$(BCCD),$(VOC)) --output runs/$*_boxes

result-%: runs/%/model_final.pth
	"$(BIN)/softer-iou" ablate runs/$* $(ARGS)

# The final boxes of the stock R18 and of DETR, judged by the R18's IoU branch.
result-standalone: runs/added/model_final.pth result-detr
	"$(BIN)/python" benchmarks/own_boxes.py runs/added runs/stock_final.npz --pipeline "nms | top(100)"
	"$(BIN)/python" benchmarks/own_boxes.py runs/detr runs/detr_final.npz
	"$(BIN)/softer-iou" ablate runs/added --detections runs/stock_final.npz $(ARGS)
	"$(BIN)/softer-iou" ablate runs/added --detections runs/detr_final.npz $(ARGS)
