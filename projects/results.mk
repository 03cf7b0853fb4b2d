# `make result-NAME DATA=FOLDER` trains one run of docs/results.md into runs/NAME and ablates it. FOLDER holds
# voc2007, bccd and stock_r18. A run that was stopped continues. Use -j with OMP_NUM_THREADS=1 for one a core.
VOC = --data "$(DATA)/voc2007"
STOCK = --config "$(DATA)/stock_r18/config.yaml" --weights "$(DATA)/stock_r18/model_final.pth"

RUN_voc = --config r18_cpu $(VOC)
RUN_baseline = --config r18_baseline $(VOC)
RUN_voc_seed1 = $(RUN_voc) SEED 1
RUN_baseline_seed1 = $(RUN_baseline) SEED 1
RUN_cascade = --config r18_cascade $(VOC)
RUN_kl_absval = --config projects/SofterNMS/absval.yaml $(VOC)
RUN_kl_log_var = --config projects/SofterNMS/log_var.yaml $(VOC)
RUN_iou_paper = --config projects/IoUNet/paper.yaml $(VOC)
RUN_iou_edges = --config projects/IoUNet/edges.yaml $(VOC)
RUN_added = $(STOCK) --freeze-detector $(VOC)
RUN_added_roialign = $(RUN_added) MODEL.SOFTER_IOU.IOU.POOLER_TYPE ROIAlignV2
RUN_added_roipool = $(RUN_added) MODEL.SOFTER_IOU.IOU.POOLER_TYPE ROIPool
RUN_bccd = --config r18_cpu --data "$(DATA)/bccd"
RUN_bccd_baseline = --config r18_baseline --data "$(DATA)/bccd"

.PRECIOUS: runs/%/model_final.pth

runs/%/model_final.pth: | $(ENV)
	$(if $(and $(DATA),$(RUN_$*)),,$(error Give DATA=FOLDER and a name from projects/results.mk))
	"$(BIN)/softer-iou" train $(RUN_$*) --output runs/$* --resume

result-%: runs/%/model_final.pth
	"$(BIN)/softer-iou" ablate runs/$* $(ARGS)
