// A quantized convolution as TensorFlow lowered it to TOSA before 1.0: uint8 in and out, an open
// batch, an input zero point of -128, and a weight scale for each channel.
!image = !quant.uniform<u8:f32, 0.0039215688593685627>
!pixels = !quant.uniform<i8:f32, 0.0039215688593685627:-128>
!weights = !quant.uniform<i8<-127:127>:f32:0, {0.0021, 0.0034, 0.0017}>
!biases = !quant.uniform<i32:f32:0, {8.2352946e-06, 1.3333334e-05, 6.6666671e-06}>
!features = !quant.uniform<i8:f32, 0.004:-3>
!result = !quant.uniform<u8:f32, 0.004:125>

func.func @main(%image: tensor<?x16x16x2x!image>) -> tensor<?x16x16x3x!result> {
  %weights = "tosa.const"() {value = dense<[
      [[[127, -31], [8, 64]], [[-90, 12], [45, -77]]],
      [[[-20, 55], [-127, 3]], [[71, 38], [-9, 14]]],
      [[[33, -101], [60, -48]], [[-5, 127], [-82, 19]]]]> : tensor<3x2x2x2xi8>}
      : () -> tensor<3x2x2x2x!weights>
  %biases = "tosa.const"() {value = dense<[-5200, 310, 1874]> : tensor<3xi32>}
      : () -> tensor<3x!biases>
  %pixels = "tosa.rescale"(%image) {
      input_zp = 0 : i32, output_zp = -128 : i32, multiplier = array<i32: 1073741824>,
      shift = array<i32: 30>, scale32 = true, double_round = false, per_channel = false}
      : (tensor<?x16x16x2x!image>) -> tensor<?x16x16x2x!pixels>
  %sums = "tosa.conv2d"(%pixels, %weights, %biases) {
      pad = array<i64: 0, 1, 0, 1>, stride = array<i64: 1, 1>, dilation = array<i64: 1, 1>,
      quantization_info = #tosa.conv_quant<input_zp = -128, weight_zp = 0>}
      : (tensor<?x16x16x2x!pixels>, tensor<3x2x2x2x!weights>, tensor<3x!biases>)
      -> tensor<?x16x16x3xi32>
  %features = "tosa.rescale"(%sums) {
      input_zp = 0 : i32, output_zp = -3 : i32,
      multiplier = array<i32: 1131850272, 1832519488, 1832519488>, shift = array<i32: 39, 39, 40>,
      scale32 = true, double_round = true, per_channel = true}
      : (tensor<?x16x16x3xi32>) -> tensor<?x16x16x3x!features>
  %result = "tosa.rescale"(%features) {
      input_zp = -3 : i32, output_zp = 125 : i32, multiplier = array<i32: 1073741824>,
      shift = array<i32: 30>, scale32 = true, double_round = false, per_channel = false}
      : (tensor<?x16x16x3x!features>) -> tensor<?x16x16x3x!result>
  return %result : tensor<?x16x16x3x!result>
}
