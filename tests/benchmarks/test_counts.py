from benchmarks.counts import count

HLO = """HloModule example

%inside_a_kernel (x: f32[4]) -> f32[4] {
  %x = f32[4]{0} parameter(0)
  ROOT %negate = f32[4]{0} negate(%x)
}

%body (x: (f32[4])) -> (f32[4]) {
  %x = (f32[4]{0}) parameter(0)
  %both = (bf16[2,3]{1,0}, /*index=1*/pred[5]{0}, s32[]) fusion(%x), calls=%inside_a_kernel
  %loop_dynamic_update_slice_fusion = f32[999]{0} fusion(%x), calls=%inside_a_kernel
  ROOT %result = (f32[4]{0}) tuple(%x)
}

%nothing (x: f32[4]) -> f32[4] {
  ROOT %x = f32[4]{0} parameter(0)
}

ENTRY %main (x: f32[4]) -> f32[4] {
  %x = f32[4]{0} parameter(0)
  %counted = (f32[4]{0}) while(%x), condition=%nothing, body=%body, backend_config=COUNTED
  %open = (f32[4]{0}) while(%x), condition=%nothing, body=%body
  %either = f32[4]{0} conditional(%x), branch_computations={%nothing, %body}, metadata={}
  %called = f32[4]{0} call(%x), to_apply=%body
  ROOT %copy = f32[4]{0} copy(%x)
}
""".replace("COUNTED", '{"known_trip_count":{"n":"10"}}')


def test_launches_bytes_and_waits_of_a_known_program():
    iterations, bytes_each = 10 + 1 + 1 + 1, 12 + 5 + 4
    assert count(HLO) == (2 * iterations + 1, bytes_each * iterations + 16, 2)


def test_the_gpu_kernel_stores_its_vectors_at_every_step():
    results = "f32[2,100]{1,0}, " * 3 + "f32[2,16,8]{2,1,0}"
    call = f'  %k = ({results}) custom-call(%x), custom_call_target="triton_kernel_call_ffi"'
    assert count(f"ENTRY %main () -> () {{\n{call}\n}}") == (1, 17 * 3 * 800 + 1024, 0)
