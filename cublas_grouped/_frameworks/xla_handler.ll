; What XLA calls for each of our operations in a compiled program. Built by xla_handler.py.
;
; A call's key is its CUDA context, the types and shapes of its buffers, and its description. The
; first call with a key asks Python for a program (_cuda/program.py). All others only run that.
;
; XLA calls twice in each run. In its initialize stage, which comes before any of the run's work, the
; handler only finds or makes the program. Loading a kernel waits for the GPU, which in the execute
; stage could be waiting in a collective for a rank that is waiting for us.

; From xla/ffi/api/c_api.h, version 0.3. Most start with their size and a list of extensions.
%Api = type { i64, ptr, %Version, ptr, [5 x ptr] }  ; its first functions
%Version = type { i64, ptr, i32, i32 }
%Extension = type { i64, i32, ptr, ptr }            ; size, kind, the next, and its %Metadata
%Metadata = type { i64, %Version, i32 }             ; and the traits
%Frame = type { i64, ptr, ptr, ptr, i32, %Buffers, %Buffers, %Attributes }  ; API, context, stage
%Buffers = type { i64, ptr, i64, ptr, ptr }         ; count, kinds, %Buffer pointers
%Attributes = type { i64, ptr, i64, ptr, ptr, ptr } ; count, kinds, names, %Text pointers
%Buffer = type { i64, ptr, i32, ptr, i64, ptr }     ; type, data, rank, extents
%Text = type { ptr, i64 }
%Request = type { i64, ptr, ptr, ptr }              ; context and stream, or message and code

; Mirrored in xla_handler.py.
%Shape = type { i64, i64, [4 x i64] }               ; type, rank, extents
%Entry = type { ptr, ptr, %Text, %Text, %Text, i64, i64 }
%Relocation = type { i32, i32 }                     ; a word's offset, and what to add to it
%Call = type { ptr, ptr, ptr, ptr, ptr }            ; a function and its arguments

@plan = global ptr null             ; (key, bytes) -> %Entry
@get_context = global ptr null      ; cuCtxGetCurrent
@entries = internal global ptr null ; a list, to which threads only add
@damaged = internal constant [46 x i8] c"cublas_grouped: this call has no description.\00"
@misaligned = internal constant [55 x i8] c"cublas_grouped: a buffer is not on a 16-byte boundary.\00"
@failed = internal constant [43 x i8] c"cublas_grouped: CUDA failed with error %d.\00"

declare ptr @calloc(i64, i64)
declare ptr @aligned_alloc(i64, i64)
declare void @free(ptr)
declare ptr @memcpy(ptr, ptr, i64)
declare i32 @memcmp(ptr, ptr, i64)
declare i32 @snprintf(ptr, i64, ptr, ...)

; Returns null, or an error of XLA's.
define ptr @handle(ptr %frame) {
start:
  %f = load %Frame, ptr %frame
  %extension = extractvalue %Frame %f, 1
  %is_extended = icmp ne ptr %extension, null
  br i1 %is_extended, label %extended, label %called

extended:
  %e = load %Extension, ptr %extension
  %kind = extractvalue %Extension %e, 1
  %wants_metadata = icmp eq i32 %kind, 1
  br i1 %wants_metadata, label %introduce, label %called

introduce:  ; with the trait that lets XLA capture us in a command buffer
  %metadata = extractvalue %Extension %e, 3
  %version = getelementptr %Metadata, ptr %metadata, i64 0, i32 1
  %traits = getelementptr %Metadata, ptr %metadata, i64 0, i32 2
  store %Version { i64 24, ptr null, i32 0, i32 3 }, ptr %version
  store i32 1, ptr %traits
  ret ptr null

called:
  %attributes = extractvalue %Frame %f, 7, 2
  %has_one = icmp eq i64 %attributes, 1
  br i1 %has_one, label %attribute, label %refuse

attribute:
  %kinds = extractvalue %Frame %f, 7, 3
  %its_kind = load i32, ptr %kinds
  %is_text = icmp eq i32 %its_kind, 4
  br i1 %is_text, label %described, label %refuse

refuse:
  %refusal = call ptr @error(%Frame %f, ptr @damaged)
  ret ptr %refusal

described:  ; The bases are the image, the stream and the buffers. After them comes the key.
  %values = extractvalue %Frame %f, 7, 5
  %value = load ptr, ptr %values
  %description = load %Text, ptr %value
  %text = extractvalue %Text %description, 0
  %text_bytes = extractvalue %Text %description, 1
  %inputs = extractvalue %Frame %f, 5, 2
  %results = extractvalue %Frame %f, 6, 2
  %buffers = add i64 %inputs, %results
  %shape_bytes = mul i64 %buffers, 48
  %fixed_bytes = add i64 %shape_bytes, 24
  %key_bytes = add i64 %fixed_bytes, %text_bytes
  %all_bytes = add i64 %key_bytes, %fixed_bytes
  %bases = call ptr @calloc(i64 %all_bytes, i64 1)
  %key = getelementptr i8, ptr %bases, i64 %fixed_bytes

  %getter = load ptr, ptr @get_context
  call i32 %getter(ptr %key)
  %counts = getelementptr i64, ptr %key, i64 1
  %results_count = getelementptr i64, ptr %key, i64 2
  store i64 %inputs, ptr %counts
  store i64 %results, ptr %results_count
  %input_shapes = getelementptr i64, ptr %key, i64 3
  %result_shapes = getelementptr %Shape, ptr %input_shapes, i64 %inputs
  %input_bases = getelementptr ptr, ptr %bases, i64 2
  %result_bases = getelementptr ptr, ptr %input_bases, i64 %inputs
  %input_list = extractvalue %Frame %f, 5
  %result_list = extractvalue %Frame %f, 6
  %input_bits = call i64 @read(%Buffers %input_list, ptr %input_shapes, ptr %input_bases)
  %result_bits = call i64 @read(%Buffers %result_list, ptr %result_shapes, ptr %result_bases)
  %key_text = getelementptr i8, ptr %key, i64 %fixed_bytes
  call ptr @memcpy(ptr %key_text, ptr %text, i64 %text_bytes)

  %bits = or i64 %input_bits, %result_bits
  %low_bits = and i64 %bits, 15
  %stage = extractvalue %Frame %f, 4
  %is_initializing = icmp eq i32 %stage, 2
  %has_no_low_bits = icmp eq i64 %low_bits, 0
  %are_aligned = or i1 %has_no_low_bits, %is_initializing  ; addresses count only for a launch
  %entry = call ptr @find(ptr %key, i64 %key_bytes)
  %n = load %Entry, ptr %entry
  %of_planning = extractvalue %Entry %n, 1
  %message = select i1 %are_aligned, ptr %of_planning, ptr @misaligned
  %has_message = icmp ne ptr %message, null
  br i1 %has_message, label %report, label %found

report:
  %reported = call ptr @error(%Frame %f, ptr %message)
  br label %end

found:
  br i1 %is_initializing, label %end, label %planned

planned:
  %no_stream = call ptr @get_stream(%Frame %f, ptr %bases)
  %has_stream = icmp eq ptr %no_stream, null
  br i1 %has_stream, label %launch, label %end

launch:
  %status = call i32 @run(%Entry %n, ptr %bases)
  %has_failed = icmp ne i32 %status, 0
  br i1 %has_failed, label %fail, label %end

fail:
  %sentence = alloca [64 x i8]
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %sentence, i64 64, ptr @failed, i32 %status)
  %failure = call ptr @error(%Frame %f, ptr %sentence)
  br label %end

end:
  %outcome = phi ptr [%reported, %report], [null, %found], [%no_stream, %planned], [null, %launch],
                     [%failure, %fail]
  call void @free(ptr %bases)
  ret ptr %outcome
}

; Writes each buffer's shape and address. Returns the bits that any address has.
define internal i64 @read(%Buffers %list, ptr %shapes, ptr %bases) {
start:
  %count = extractvalue %Buffers %list, 2
  %buffers = extractvalue %Buffers %list, 4
  br label %loop

loop:
  %i = phi i64 [0, %start], [%next, %body]
  %bits = phi i64 [0, %start], [%more_bits, %body]
  %is_done = icmp eq i64 %i, %count
  br i1 %is_done, label %end, label %body

body:
  %slot = getelementptr ptr, ptr %buffers, i64 %i
  %buffer = load ptr, ptr %slot
  %b = load %Buffer, ptr %buffer
  %type = extractvalue %Buffer %b, 2
  %data = extractvalue %Buffer %b, 3
  %rank = extractvalue %Buffer %b, 4
  %extents = extractvalue %Buffer %b, 5
  %to_type = getelementptr %Shape, ptr %shapes, i64 %i, i32 0
  %to_rank = getelementptr %Shape, ptr %shapes, i64 %i, i32 1
  %to_extents = getelementptr %Shape, ptr %shapes, i64 %i, i32 2
  %to_base = getelementptr ptr, ptr %bases, i64 %i
  %fits = icmp ule i64 %rank, 4
  %axes = select i1 %fits, i64 %rank, i64 4
  %bytes = mul i64 %axes, 8
  store i32 %type, ptr %to_type
  store i64 %rank, ptr %to_rank
  store ptr %data, ptr %to_base
  call ptr @memcpy(ptr %to_extents, ptr %extents, i64 %bytes)
  %address = ptrtoint ptr %data to i64
  %more_bits = or i64 %bits, %address
  %next = add i64 %i, 1
  br label %loop

end:
  ret i64 %bits
}

; An entry that is an error does not join the list.
define internal ptr @find(ptr %key, i64 %bytes) {
start:
  %first = load atomic ptr, ptr @entries acquire, align 8
  br label %loop

loop:
  %entry = phi ptr [%first, %start], [%next, %measure], [%next, %compare]
  %is_end = icmp eq ptr %entry, null
  br i1 %is_end, label %new, label %measure

measure:
  %n = load %Entry, ptr %entry
  %next = extractvalue %Entry %n, 0
  %its_key = extractvalue %Entry %n, 2, 0
  %its_bytes = extractvalue %Entry %n, 2, 1
  %is_as_long = icmp eq i64 %its_bytes, %bytes
  br i1 %is_as_long, label %compare, label %loop

compare:
  %order = call i32 @memcmp(ptr %its_key, ptr %key, i64 %bytes)
  %is_same = icmp eq i32 %order, 0
  br i1 %is_same, label %found, label %loop

found:
  ret ptr %entry

new:
  %planner = load ptr, ptr @plan
  %made = call ptr %planner(ptr %key, i64 %bytes)
  %its_message = getelementptr %Entry, ptr %made, i64 0, i32 1
  %message = load ptr, ptr %its_message
  %is_good = icmp eq ptr %message, null
  br i1 %is_good, label %join, label %end

join:
  %latest = load atomic ptr, ptr @entries acquire, align 8
  store ptr %latest, ptr %made
  %swap = cmpxchg ptr @entries, ptr %latest, ptr %made release monotonic
  %has_joined = extractvalue { ptr, i1 } %swap, 1
  br i1 %has_joined, label %end, label %join

end:
  ret ptr %made
}

; Returns the status of the first call that fails.
define internal i32 @run(%Entry %n, ptr %bases) {
start:
  %original = extractvalue %Entry %n, 3, 0
  %bytes = extractvalue %Entry %n, 3, 1
  %relocations = extractvalue %Entry %n, 4, 0
  %relocation_bytes = extractvalue %Entry %n, 4, 1
  %first_call = extractvalue %Entry %n, 5
  %calls = extractvalue %Entry %n, 6
  %image = call ptr @aligned_alloc(i64 64, i64 %bytes)
  call ptr @memcpy(ptr %image, ptr %original, i64 %bytes)
  store ptr %image, ptr %bases
  br label %relocating

relocating:
  %at = phi i64 [0, %start], [%further, %relocate]
  %is_relocated = icmp eq i64 %at, %relocation_bytes
  br i1 %is_relocated, label %calling, label %relocate

relocate:
  %relocation = getelementptr i8, ptr %relocations, i64 %at
  %r = load %Relocation, ptr %relocation
  %offset = extractvalue %Relocation %r, 0
  %index = extractvalue %Relocation %r, 1
  %word = getelementptr i8, ptr %image, i32 %offset
  %its_base = getelementptr i64, ptr %bases, i32 %index
  %value = load i64, ptr %word
  %base = load i64, ptr %its_base
  %address = add i64 %value, %base
  store i64 %address, ptr %word
  %further = add i64 %at, 8
  br label %relocating

calling:
  %i = phi i64 [0, %relocating], [%next, %call]
  %is_done = icmp eq i64 %i, %calls
  br i1 %is_done, label %end, label %call

call:
  %list = getelementptr i8, ptr %image, i64 %first_call
  %one = getelementptr %Call, ptr %list, i64 %i
  %c = load %Call, ptr %one
  %function = extractvalue %Call %c, 0
  %a0 = extractvalue %Call %c, 1
  %a1 = extractvalue %Call %c, 2
  %a2 = extractvalue %Call %c, 3
  %a3 = extractvalue %Call %c, 4
  %status = call i32 %function(ptr %a0, ptr %a1, ptr %a2, ptr %a3)
  %next = add i64 %i, 1
  %is_good = icmp eq i32 %status, 0
  br i1 %is_good, label %calling, label %end

end:
  %outcome = phi i32 [0, %calling], [%status, %call]
  call void @free(ptr %image)
  ret i32 %outcome
}

; Into the second base. Returns null, or an error of XLA's.
define internal ptr @get_stream(%Frame %f, ptr %bases) {
  %context = extractvalue %Frame %f, 3
  %r = insertvalue %Request { i64 32, ptr null, ptr null, ptr null }, ptr %context, 2
  %request = alloca %Request
  store %Request %r, ptr %request
  %error = call ptr @ask(%Frame %f, i64 4, ptr %request)
  %answer = load %Request, ptr %request
  %stream = extractvalue %Request %answer, 3
  %base = getelementptr ptr, ptr %bases, i64 1
  store ptr %stream, ptr %base
  ret ptr %error
}

; With the code of a failed precondition. XLA copies the message.
define internal ptr @error(%Frame %f, ptr %message) {
  %r = insertvalue %Request { i64 28, ptr null, ptr null, ptr inttoptr (i64 9 to ptr) }, ptr %message, 2
  %request = alloca %Request
  store %Request %r, ptr %request
  %error = call ptr @ask(%Frame %f, i64 0, ptr %request)
  ret ptr %error
}

; Calls the function of XLA's API that has this number.
define internal ptr @ask(%Frame %f, i64 %number, ptr %request) {
  %api = extractvalue %Frame %f, 2
  %slot = getelementptr %Api, ptr %api, i64 0, i32 4, i64 %number
  %function = load ptr, ptr %slot
  %answer = call ptr %function(ptr %request)
  ret ptr %answer
}
