"""Every name in torch that dpdoctor patches, registers a kernel for, or reads although it is private.

`manifest.check` holds the script's torch to this list, and `tests/unit/test_manifest.py` holds the source to it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

NEWEST_TESTED = (2, 16)


@dataclass(frozen=True)
class Names:
    """Attributes of one owner, and the torch releases and builds that have them."""

    # "module", or "module:attribute.attribute".
    owner: str
    words: str
    since: tuple[int, int] = (0, 0)
    build: Literal["cuda", "nccl"] | None = None
    # What the report loses without them. If this is empty, the run cannot go on.
    without: str = ""
    # For attributes that are only set later, such as an instance's: the owner's function whose code names them.
    used_in: str = ""

    @property
    def names(self) -> list[str]:
        return self.words.split()

    @property
    def module(self) -> str:
        return self.owner.partition(":")[0]

    @property
    def path(self) -> str:
        return self.owner.partition(":")[2]

    @property
    def prefix(self) -> str:
        return self.owner.replace(":", ".")


_FINDINGS = "some findings may be missing"
_COLLECTIVES = "collectives are not logged"
_SHARDING = "some of the memory of a sharded model may be in the wrong category"
_COMPILED = "compiled code may be attributed wrongly"
_PLANS = "torch.compile may run eagerly"
_REAL_CUDA = "a part of torch.cuda or torch.accelerator may not work on simulated GPUs"

# By the part of dpdoctor that uses them. "tracker" holds what both backends share, and each strategy has a part.
# fmt: off
MANIFEST: dict[str, list[Names]] = {
    "tracker": [
        Names("torch", "load save"),
        Names("torch:Tensor", "to cuda _base _indices _values"),
        Names("torch._C", "_cuda_getDeviceCount _cuda_init _cuda_hasPrimaryContext", build="cuda"),
        Names("torch._C:_functions.NllLossBackward0", "_raw_saved_weight _saved_ignore_index _saved_reduction",
              without=_FINDINGS),
        Names("torch._C:_functions.MeanBackward0", "_saved_self_sym_sizes", without=_FINDINGS),
        Names("torch._C:_functions.NativeBatchNormBackward0", "_saved_training", without=_FINDINGS),
        Names("torch._C:_functions.VarBackward0", "_saved_dim", without=_FINDINGS),
        Names("torch._C:_autograd.SavedTensor", "data", since=(2, 10), without=_FINDINGS),
        Names("torch._dynamo.eval_frame:OptimizedModule", "_orig_mod", used_in="__init__", without=_FINDINGS),
        Names("torch._dynamo.convert_frame", "CatchErrorsWrapper.__call__", without=_COMPILED),
        Names("torch._dynamo.output_graph", "OutputGraph.call_user_compiler", without=_COMPILED),
        Names("torch._dynamo.types", "ConvertFrameReturn FrameAction FrameExecStrategy", since=(2, 7),
              without=_COMPILED),
        Names("torch._guards", "TracingContext.try_get"),
        Names("torch._utils", "_get_device_index"),
        Names("torch._utils:ExceptionWrapper", "__init__ reraise"),
        Names("torch.autograd", "backward grad"),
        Names("torch.autograd.function:BackwardCFunction", "_raw_saved_tensors", without=_FINDINGS),
        Names("torch.backends.cuda:matmul", "fp32_precision", since=(2, 9), without="TF32 may go unnoticed"),
        Names("torch.cuda:OutOfMemoryError", "__init__"),
        Names("torch.nn:Module", "__getattribute__ __setattr__ load_state_dict state_dict to cuda _compiled_call_impl"),
        Names("torch.nn:Module", "zero_grad"),
        Names("torch.nn:Module", "_buffers _modules _parameters", used_in="__init__", without=_FINDINGS),
        Names("torch.nn.modules.batchnorm", "_BatchNorm"),
        Names("torch.nn.modules.conv", "_ConvNd"),
        Names("torch.nn.modules.module", "_global_forward_hooks _global_forward_pre_hooks"),
        Names("torch.nn.parameter:UninitializedTensorMixin", "_allowed_methods"),
        Names("torch.optim:Optimizer", "__init__ profile_hook_step zero_grad"),
        Names("torch.serialization", "load save"),
        Names("torch.utils.data:BatchSampler", "__iter__ __len__"),
        Names("torch.utils.data:DataLoader", "__init__ __iter__ __len__"),
        Names("torch.utils.data.dataloader:_BaseDataLoaderIter", "__len__ __next__"),
        Names("torch.utils.data.dataloader:_BaseDataLoaderIter", "_index_sampler _num_yielded", used_in="__init__"),
        Names("torch.utils.data.dataloader:_BaseDataLoaderIter", "_dataset _sampler_iter", used_in="__init__"),
    ],
    "collectives": [
        Names("torch._C", "_current_autograd_node _current_graph_task_id"),
        Names("torch.distributed", "destroy_process_group init_process_group device_mesh.init_process_group",
              without=_COLLECTIVES),
        Names("torch.distributed.distributed_c10d",
              "_get_default_store _new_process_group_helper _world destroy_process_group init_process_group",
              without=_COLLECTIVES),
        Names("torch.nn.parallel:DistributedDataParallel",
              "_check_global_requires_backward_grad_sync _find_common_rank _sync_module_buffers", without=_FINDINGS),
    ],
    "dp": [
        Names("torch.nn:DataParallel", "__getattr__ __init__ __setattr__ forward"),
        Names("torch.nn:Module", "_is_replica", used_in="_replicate_for_data_parallel", without=_FINDINGS),
        Names("torch.nn.parallel", "data_parallel gather parallel_apply replicate"),
        Names("torch.nn.parallel._functions:Gather", "backward"),
        Names("torch.nn.parallel.comm", "broadcast_coalesced gather reduce_add_coalesced scatter"),
        Names("torch.nn.parallel.data_parallel", "data_parallel gather parallel_apply replicate scatter_kwargs"),
        Names("torch.nn.parallel.parallel_apply", "parallel_apply"),
        Names("torch.nn.parallel.replicate", "replicate"),
        Names("torch.nn.parallel.scatter_gather", "gather scatter_kwargs"),
    ],
    "ddp": [
        Names("torch.multiprocessing.spawn:ProcessContext", "join"),
        Names("torch.nn.parallel:DistributedDataParallel", "__init__ __setattr__ _pre_forward"),
        Names("torch:Tensor", "_version"),
        Names("torch._C", "_current_graph_task_id"),
        Names("torch.distributed", "init_process_group distributed_c10d.init_process_group"),
        Names("torch.utils.checkpoint:CheckpointFunction", "forward", without=_FINDINGS),
        Names("torch", "bernoulli multinomial normal rand rand_like randint randint_like randn randn_like"),
        Names("torch:Tensor", "normal_ uniform_"),
        Names("torch._C:_autograd", "_get_sequence_nr", without=_FINDINGS),
        Names("torch._C:_functions.MeanBackward0", "_sequence_nr", without=_FINDINGS),
        Names("torch.distributed.algorithms.join:Join", "__init__"),
        Names("torch.jit._builtins", "_find_builtin _register_builtin"),
        Names("torch.nn.parallel:DistributedDataParallel", "_use_python_reducer", used_in="__init__",
              without=_FINDINGS),
        Names("torch.nn:Parameter", "data"),
        Names("torch.nn.utils.clip_grad", "clip_grad_norm_ clip_grad_value_"),
        Names("torch.optim.lr_scheduler", "LRScheduler.step ReduceLROnPlateau.step"),
        Names("torch.utils._device", "_device_constructors"),
        Names("torch.utils.data._utils.fetch:_MapDatasetFetcher", "fetch"),
    ],
    "fsdp": [
        Names("torch.distributed.fsdp._flat_param:FlatParamHandle",
              "__init__ _use_unsharded_views init_flat_param_attributes pre_unshard shard unshard", without=_SHARDING),
        Names("torch.distributed.fsdp._flat_param:FlatParamHandle", "_offload_params _sharding_strategy",
              used_in="__init__", without=_SHARDING),
        Names("torch.distributed.fsdp._flat_param:FlatParameter", "_param_infos", used_in="_init_metadata",
              without=_SHARDING),
        Names("torch.distributed.fsdp._exec_order_utils:_ExecOrderData", "_check_order", without=_FINDINGS),
        Names("torch.distributed.fsdp._runtime_utils", "_post_backward_hook", without=_SHARDING),
        Names("torch.distributed.fsdp._runtime_utils", "_sync_gradients", used_in="_post_backward_hook",
              without=_SHARDING),
        Names("torch.distributed.fsdp._flat_param:FlatParamHandle", "_local_shard _saved_grad_shard",
              used_in="prepare_gradient_for_backward",
              without=_SHARDING),
        Names("torch.distributed.fsdp._state_dict_utils", "_full_post_state_dict_hook", without=_SHARDING),
        Names("torch.distributed.fsdp._optim_utils", "_optim_state_dict", without=_SHARDING),
        Names("torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup",
              "__init__ _reshard_after_forward post_backward reshard unshard wait_for_unshard", since=(2, 6),
              without=_SHARDING),
        Names("torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup", "_partial_reduce_output",
              used_in="__init__", since=(2, 6), without=_SHARDING),
        Names("torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam", "_unsharded_param",
              used_in="init_unsharded_param", since=(2, 6), without=_SHARDING),
        Names("torch.distributed._state_dict_utils", "_gather_state_dict", without=_SHARDING),
        Names("torch.distributed.tensor._api:DTensor", "full_tensor", since=(2, 5), without=_SHARDING),
    ],
    "tp": [
        Names("torch.distributed.tensor.parallel.api", "parallelize_module", without=_SHARDING),
    ],
    # The runs that `compare` and `fix` make.
    "experiments": [
        Names("torch:Tensor", "__float__ __format__ __int__ __repr__ cpu item tolist"),
        Names("torch._C:_functions.IndexBackward0", "_saved_indices"),
        Names("torch._C:_functions.SumBackward1", "_saved_dim"),
        Names("torch:Tensor", "bernoulli_"),
        Names("torch.amp:GradScaler", "__init__ scale"),
        Names("torch:autocast", "__init__"),
        Names("torch:autocast", "_enabled", used_in="__init__"),
        Names("torch.nn.parallel:DistributedDataParallel", "forward"),
        Names("torch.backends.cudnn", "allow_tf32"),
        Names("torch.nn:Module", "__call__ __init__"),
        Names("torch.nn:Module", "_backward_hooks _forward_hooks _forward_pre_hooks", used_in="__init__"),
        Names("torch.nn:RNNBase", "__init__"),
        Names("torch.nn.functional", "batch_norm dropout dropout1d dropout2d dropout3d scaled_dot_product_attention"),
        Names("torch.nn.modules.dropout", "_DropoutNd"),
        Names("torch.nn.modules.loss", "_Loss"),
        Names("torch.optim:Optimizer", "add_param_group"),
        Names("torch.utils.data._utils.fetch:_IterableDatasetFetcher", "__init__"),
        Names("torch.utils.data.dataloader:_BaseDataLoaderIter", "_next_index"),
        Names("torch.utils.data.dataloader:_BaseDataLoaderIter", "_auto_collation", used_in="__init__"),
    ],
    # The write guard, where it has to divert writes in Python.
    "guard": [
        Names("torch", "from_file UntypedStorage.from_file"),
        Names("torch._C", """import_ir_module PyTorchFileReader.__init__ PyTorchFileWriter.__init__ ScriptFunction.save
              ScriptModule.save ScriptModule._save_for_mobile"""),
        Names("torch.autograd.profiler:profile", "export_chrome_trace"),
        Names("torch.hub", "_get_cache_or_reload download_url_to_file", without="its downloads may not be kept"),
        Names("torch.serialization", "_load _save", without="a large checkpoint takes its full size"),
    ],
    "stand-ins": [
        Names("torch.amp:GradScaler", "load_state_dict"),
        Names("torch.hub", "load_state_dict_from_url"),
        Names("torch.nn.modules.module", "_IncompatibleKeys"),
        Names("torch.optim:Optimizer", "load_state_dict"),
        Names("torch.optim.lr_scheduler:LRScheduler", "load_state_dict"),
    ],
    "cuda": [
        Names("torch._C", """_cuda_attach_out_of_memory_observer _cuda_clearCublasWorkspaces _cuda_getCurrentRawStream
              _cuda_memoryStats _cuda_resetPeakMemoryStats"""),
        Names("torch._C", "_accelerator_resetPeakStats", since=(2, 9)),
        Names("torch", "_disable_dynamo"),
        Names("torch:ops.c10d", "_allgather_base_ _reduce_scatter_base_ allreduce_.default._schema",
              without=_COLLECTIVES),
        Names("torch._C:DispatchKey", "BackendSelect"),
        Names("torch.cuda", "_lazy_call CUDAGraph.capture_begin"),
        Names("torch.cuda.memory", "_record_memory_history _snapshot"),
    ],
    "simulated": [
        Names("torch", """Event Generator Stream set_default_tensor_type _addmm_activation
              _cudnn_rnn_flatten_weight _use_cudnn_rnn_flatten_weight
              clear_autocast_cache get_autocast_dtype get_autocast_gpu_dtype is_autocast_enabled set_autocast_dtype
              set_autocast_enabled set_autocast_gpu_dtype
              arange as_tensor asarray bartlett_window blackman_window empty empty_like empty_permuted empty_strided eye
              full full_like hamming_window hann_window kaiser_window linspace logspace normal ones ones_like rand
              rand_like randint randint_like randn randn_like randperm range scalar_tensor sparse_bsc_tensor
              sparse_bsr_tensor sparse_compressed_tensor sparse_coo_tensor sparse_csc_tensor sparse_csr_tensor tensor
              tril_indices triu_indices zeros zeros_like"""),
        Names("torch:Generator", "_cdata"),
        Names("torch:Tensor", "clone"),
        Names("torch:Tensor", """__dlpack__ __new__ _is_view _nnz is_cuda is_pinned new new_empty new_empty_strided
              new_full new_ones new_tensor new_zeros normal_ pin_memory type uniform_"""),
        Names("torch:UntypedStorage", "__new__ _cdata _share_cuda_ is_shared new resize_"),
        Names("torch:device", "__eq__ __hash__ __ne__"),
        Names("torch:ops.aten.view.default", "_op_dk _schema"),
        Names("torch:ops.aten", """_assert_async _assert_async.msg _amp_foreach_non_finite_check_and_unscale_ _copy_from
              _copy_from_and_resize _embedding_bag _embedding_bag_backward _foreach_copy_ _fused_rms_norm
              _has_compatible_shallow_copy_type _linalg_check_errors _local_scalar_dense _log_softmax
              _native_multi_head_attention _nested_from_padded _nested_tensor_from_mask
              _nested_tensor_from_mask_left_aligned _nested_tensor_from_tensor_list _reshape_alias
              _scaled_dot_product_attention_math _softmax _to_sparse _to_sparse.sparse_dim _to_sparse_bsc _to_sparse_bsr
              _to_sparse_csc _to_sparse_csr _transformer_encoder_layer_fwd addr all.dims any.dims as_strided batch_norm
              convolution_backward_overrideable convolution_overrideable empty.memory_format empty_strided group_norm
              gru.data gru.input is_pinned is_set_to log_softmax.int lstm.data lstm.input mish_backward
              native_group_norm native_layer_norm quantize_per_channel quantize_per_tensor
              quantize_per_tensor.tensor_qparams record_stream resize_ rms_norm rnn_relu.data rnn_relu.input
              rnn_tanh.data rnn_tanh.input scaled_dot_product_attention set_ set_.source_Storage
              set_.source_Storage_storage_offset set_.source_Tensor silu_backward softmax.int unfold view
              view_as_complex view_as_real _chunk_cat _chunk_cat.out"""),
        Names("torch._C", """DisableTorchFunction DispatchKeySet Generator Stream _DisableAutocast _DisableTorchDispatch
              _ExcludeDispatchKeyGuard _ForceDispatchKeyGuard _are_functorch_transforms_active _current_graph_task_id
              _dispatch_get_registrations_for_dispatch_key _dispatch_key_parse _dispatch_tls_local_exclude_set
              _dispatch_tls_local_include_set _from_dlpack _get_fp32_precision_getter _get_privateuse1_backend_name
              _has_mps _jit_set_texpr_fuser_enabled _rename_privateuse1_backend _set_graph_executor_optimize
              _to_dlpack"""),
        # The simulator puts its own functions in the place of these.
        Names("torch._C", """_accelerator_emptyCache _accelerator_exchangeDevice _accelerator_getDeviceIndex
              _accelerator_getDeviceStats _accelerator_getMemoryInfo _accelerator_getStream
              _accelerator_isAllocatorInitialized _accelerator_maybeExchangeDevice _accelerator_resetAccumulatedStats
              _accelerator_resetPeakStats _accelerator_setAllocatorSettings _accelerator_setDeviceIndex
              _accelerator_setStream _accelerator_synchronizeDevice""", without=_REAL_CUDA),
        Names("torch._C", "_accelerator_emptyHostCache", since=(2, 12), without=_REAL_CUDA),
        Names("torch._C", "_accelerator_getDefaultGenerator", since=(2, 14), without=_REAL_CUDA),
        Names("torch._C", """_broadcast _broadcast_coalesced _broadcast_out _gather _gather_out _scatter _scatter_out
              _cuda_attach_out_of_memory_observer _cuda_canDeviceAccessPeer _cuda_clearCublasWorkspaces _cuda_emptyCache
              _cuda_exchangeDevice _cuda_getAllocatorBackend _cuda_getArchFlags _cuda_getCompiledVersion
              _cuda_getCurrentRawStream _cuda_getCurrentStream _cuda_getDefaultStream _cuda_getDevice
              _cuda_getMemoryFraction _cuda_get_cudnn_benchmark_limit _cuda_get_sync_debug_mode _cuda_ipc_collect
              _cuda_isCurrentStreamCapturing _cuda_maybeExchangeDevice _cuda_memorySnapshot _cuda_memoryStats
              _cuda_record_memory_history _cuda_record_memory_history_legacy _cuda_resetAccumulatedMemoryStats
              _cuda_resetPeakMemoryStats _cuda_setDevice _cuda_setMemoryFraction _cuda_setStream
              _cuda_set_cudnn_benchmark_limit _cuda_set_sync_debug_mode _cuda_sleep _cuda_synchronize
              _host_emptyCache""", build="cuda", without=_REAL_CUDA),
        Names("torch._C", """_cuda_getCublasLtWorkspaceSize _cuda_getCublasWorkspaceSize _cuda_setCublasLtWorkspaceSize
              _cuda_setCublasWorkspaceSize""", since=(2, 13), build="cuda", without=_REAL_CUDA),
        Names("torch._C", "_nccl_all_reduce _nccl_reduce _nccl_version _nccl_version_suffix", build="nccl",
              without=_REAL_CUDA),
        Names("torch._C:DispatchKey", """ADInplaceOrView AutocastPrivateUse1 AutogradFunctionality CPU
              CompositeImplicitAutograd"""),
        Names("torch._C:_acc", "register_python_privateuseone_device_guard register_python_privateuseone_hook"),
        Names("torch._C:_autograd", "DeviceType _get_sequence_nr"),
        Names("torch._C", "_current_autograd_node _functions.MeanBackward0._sequence_nr"),
        Names("torch._C:_nn", "_parse_to"),
        Names("torch._C._distributed_c10d", "_create_work_from_future"),
        Names("torch._C._distributed_c10d:Logger", "set_runtime_stats_and_log"),
        Names("torch._utils", "_flatten_dense_tensors _unflatten_dense_tensors"),
        Names("torch.autograd", "_engine_run_backward _unsafe_preserve_version_counter"),
        Names("torch.autograd.function:BackwardCFunction", "apply"),
        Names("torch.autograd.graph", "_engine_run_backward"),
        Names("torch.autograd.profiler", "_get_privateuse1_backend_name emit_nvtx.__init__ profile.__init__"),
        Names("torch.backends.cuda", "is_built is_flash_attention_available"),
        Names("torch.backends.cudnn:m", "_init is_available version"),
        Names("torch.backends.cudnn.rnn", "get_cudnn_mode"),
        Names("torch.backends.mps", "is_available"),
        Names("torch.cuda", """BFloat16Tensor BoolTensor ByteTensor CharTensor DoubleTensor FloatTensor HalfTensor
              IntTensor LongTensor ShortTensor CUDAGraph Event Stream clock_rate default_generators graph
              make_graphed_callables memory_usage power_draw temperature utilization _cudart _device_count_nvml
              _exchange_device _is_in_bad_fork _lazy_init _maybe_exchange_device _queued_calls"""),
        Names("torch.cuda", "_get_device_properties", used_in="get_device_properties"),
        Names("torch.cuda._utils", "_get_device_index"),
        Names("torch.cuda.graphs", "_cuda_isCurrentStreamCapturing"),
        Names("torch.cuda.nvtx", "_nvtx"),
        Names("torch.cuda.streams", "Event Stream"),
        Names("torch.cuda", "synchronize"),
        Names("torch.distributed", "is_nccl_available"),
        Names("torch.distributed.distributed_c10d",
              "_new_process_group_helper _world default_pg_nccl_timeout is_nccl_available"),
        Names("torch.distributed.distributed_c10d", "_maybe_attach_flight_recorder", since=(2, 15),
              without="a process group may fail to start on simulated GPUs"),
        Names("torch.distributed", """batch_isend_irecv broadcast_object_list init_process_group recv_object_list
              scatter_object_list ProcessGroup._get_backend"""),
        Names("torch.distributed.distributed_c10d", """_store_based_barrier batch_isend_irecv broadcast_object_list
              init_process_group recv_object_list scatter_object_list"""),
        Names("torch.distributed.checkpoint.default_planner", "_validate_global_plan",
              without="a distributed checkpoint may fail where ranks are absent"),
        Names("torch.distributed.elastic.agent.server.local_elastic_agent", "start_processes"),
        Names("torch.distributed.launcher.api", "launch_agent"),
        Names("torch.multiprocessing", "start_processes"),
        Names("torch.multiprocessing.spawn", "start_processes"),
        Names("torch.fft", "fftfreq rfftfreq"),
        Names("torch", "_library library.Library.impl"),
        Names("torch._C", "_dispatch_has_kernel_for_dispatch_key"),
        Names("torch.mps", "device_count is_available"),
        Names("torch.nn:Module", "bfloat16 double float half to"),
        Names("torch.nn:Parameter", "__deepcopy__"),
        Names("torch.nn.init", "_no_grad_normal_ _no_grad_trunc_normal_ _no_grad_uniform_ kaiming_uniform_",
              without="a large model may take more of the host's memory"),
        Names("torch.nn.parallel.parallel_apply", "threading"),
        Names("torch.profiler.profiler", "_get_privateuse1_backend_name"),
        Names("torch.utils._device", "DeviceContext.__torch_function__"),
        Names("torch.utils._triton", "has_triton", without="libraries may not find Triton"),
        Names("torch.utils.backend_registration", "_DummyDeviceGuard _DummyPrivateUse1Hook"),
        Names("torch.utils.cpp_extension", "_jit_compile", without="CUDA extensions are built before they are refused"),
        Names("torch.version", "cuda"),
        Names("torch.xpu", "device_count is_available"),
        # For torch.compile.
        Names("torch", "_TorchCompileInductorWrapper.__call__"),
        Names("torch:ops.aten", """_scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward
              _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
              _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward"""),
        Names("torch._C", "_conv_determine_backend_memory_format", without=_PLANS),
        Names("torch._dynamo", "optimize exc.RestartAnalysis", without=_PLANS),
        Names("torch._dynamo.convert_frame:CatchErrorsWrapper", "_torchdynamo_orig_backend", used_in="__init__",
              without=_PLANS),
        Names("torch._dynamo.trace_rules",
              "get_torch_obj_rule_map torch_c_binding_in_graph_functions torch_name_rule_map", without=_PLANS),
        Names("torch._functorch.config", "patch", without=_PLANS),
        Names("torch._inductor.codegen.wrapper", "PythonWrapperCodegen._format_kernel_definition", without=_PLANS),
        Names("torch._inductor.compile_fx", "compile_fx _compile_fx_inner", without=_PLANS),
        Names("torch._inductor.config", "force_shape_pad patch shape_padding", without=_PLANS),
        Names("torch._inductor.fx_passes.pad_mm", "should_pad", without=_PLANS),
        Names("torch._inductor.graph", "GraphLowering._compile_to_module_lines", without=_PLANS),
        Names("torch._inductor.scheduler", "has_triton", without=_PLANS),
        Names("torch._inductor.select_algorithm", "PyCodeCache", without=_PLANS),
        Names("torch._ops", "HigherOrderOperator OpOverload"),
        Names("torch._prims_common", "suggest_memory_format"),
        Names("torch._subclasses.fake_tensor", "FakeTensor.__new__ is_fake"),
        Names("torch.utils._python_dispatch", "is_traceable_wrapper_subclass"),
        Names("torch.utils._pytree", "tree_leaves"),
        Names("torch.utils._triton", "has_triton_package triton_hash_with_backend", without=_PLANS),
    ],
}
# fmt: on
