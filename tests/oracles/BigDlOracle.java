import com.intel.analytics.bigdl.dllib.nn.Sequential;
import com.intel.analytics.bigdl.dllib.nn.abstractnn.AbstractModule;
import com.intel.analytics.bigdl.dllib.optim.OptimMethod;
import com.intel.analytics.bigdl.dllib.optim.Optimizer;
import com.intel.analytics.bigdl.dllib.tensor.Tensor;
import com.intel.analytics.bigdl.dllib.utils.Engine;
import com.intel.analytics.bigdl.dllib.utils.File;
import com.intel.analytics.bigdl.dllib.utils.RandomGenerator;
import com.intel.analytics.bigdl.dllib.utils.T;
import com.intel.analytics.bigdl.dllib.utils.Table;
import com.intel.analytics.bigdl.dllib.utils.python.api.JTensor;
import com.intel.analytics.bigdl.dllib.utils.python.api.PythonBigDL;
import java.nio.file.Files;
import java.nio.file.Paths;
import java.util.*;

/**
 * Real BigDL as a judge. It prints a line of "RESULT" and JSON for each model.
 *
 * <p>"make DIR" trains and saves the samples of rarer layers. "load JOB..." loads each job, a comma-separated list of
 * input shape, model file, weight file, state file and optimizer file ("-" for none), runs it and trains it further.
 */
@SuppressWarnings({"rawtypes", "unchecked"})
public class BigDlOracle {
  static PythonBigDL api = PythonBigDL.ofFloat();
  static final int ROWS = 4;

  /** A shape that starts with "t" asks for token ids. */
  static JTensor input(String shape) {
    int[] sizes = Arrays.stream((ROWS + "x" + shape.replace("t", "")).split("x")).mapToInt(Integer::parseInt).toArray();
    float[] values = new float[Arrays.stream(sizes).reduce(1, (a, b) -> a * b)];
    for (int i = 0; i < values.length; i++) values[i] = shape.startsWith("t") ? i * 7 % 11 + 1 : (float) Math.sin(i * 0.7);
    return new JTensor(values, sizes, "float", null);
  }

  static String output(AbstractModule model, String shape) {
    model.evaluate();
    return Arrays.toString(api.toJTensor((Tensor) model.forward(api.toTensor(input(shape)))).storage());
  }

  static Optimizer trainer(AbstractModule model, String shape, OptimMethod method, int lastIteration) {
    model.training();
    JTensor labels = new JTensor(new float[] {1, 2, 3, 1}, new int[] {ROWS}, "float", null);
    return api.createLocalOptimizer(Arrays.asList(input(shape)), labels, model, api.createClassNLLCriterion(null, true, true),
        new HashMap(Collections.singletonMap(model.getName(), method)), api.createMaxIteration(lastIteration), ROWS, 1);
  }

  static Sequential sequence(AbstractModule... layers) {
    Sequential model = (Sequential) api.createSequential();
    for (AbstractModule layer : layers) model.add(layer);
    return model;
  }

  static AbstractModule linear(int in, int out) {
    return api.createLinear(in, out, true, null, null, null, null, null, null);
  }

  static AbstractModule flat(int size) {
    return api.createReshape(Arrays.asList(size), true);
  }

  static void save(String folder, String shape, OptimMethod method, AbstractModule... layers) throws Exception {
    Sequential model = sequence(layers);
    model.add(api.createLogSoftMax());
    model.setName("net");
    Files.createDirectories(Paths.get(folder));
    trainer(model, shape, method, 2).setCheckpoint(folder, api.createSeveralIteration(3)).optimize();
    File.save(method, folder + "/optimMethod-net.3", true);
    api.saveBigDLModule(model, folder + "/model.bigdl", null, true);
    System.out.println("RESULT {\"case\": \"" + Paths.get(folder).getFileName() + "\", \"input\": \"" + shape + "\", \"output\": " + output(model, shape) + "}");
  }

  static void make(String folder) throws Exception {
    RandomGenerator.RNG().setSeed(7);
    save(folder + "/convolutions", "2x9x8", api.createAdagrad(0.05, 0, 0),
        api.createSpatialConvolution(2, 4, 2, 3, 2, 1, 1, 0, 2, true, null, null, null, null, null, null, true, "NCHW"),
        api.createSpatialBatchNormalization(4, 1e-3, 0.2, true, null, null, null, null, "NCHW"),
        // No bias here: with groups, BigDL computes another gradient for it than PyTorch does.
        sequence(api.createPReLU(4), api.createSpatialFullConvolution(4, 6, 3, 2, 1, 2, 1, 0, 0, 0, 2, true, null, null)),
        api.createSpatialDilatedConvolution(6, 2, 2, 3, 1, 1, 0, 1, 2, 1, null, null),
        api.createSpatialMaxPooling(2, 4, 1, 3, 0, 0, false, "NCHW"),
        api.createSpatialAveragePooling(2, 1, 1, 1, 0, 0, false, false, true, true, "NCHW"),
        flat(8), linear(8, 3));
    save(folder + "/channels_last", "5x4x2", api.createRMSprop(0.01, 0, 0.9, 1e-8),
        api.createSpatialConvolution(2, 5, 4, 3, 1, 1, 0, 0, 1, true, null, null, null, null, null, null, true, "NHWC"),
        flat(15), linear(15, 3));
    save(folder + "/temporal", "4x5", api.createAdadelta(0.9, 1e-6),
        api.createTemporalConvolution(5, 2, 3, 1, true, null, null, null, null, null, null), flat(4), linear(4, 3));
    save(folder + "/lstm", "t4", api.createAdamax(0.01, 0.9, 0.999, 1e-8),
        api.createLookupTable(11, 2, 0, Double.MAX_VALUE, 2, false, null),
        api.createRecurrent().add(api.createLSTM(2, 5, 0, null, null, null, null, null)),
        api.createSelect(2, -1), linear(5, 3));
    save(folder + "/compound", "2x3x3", api.createSGD(0.1, 0, 0, 0.9, 0, false, api.createDefault(), null, null),
        api.createSpatialSeparableConvolution(2, 4, 2, 3, 3, 1, 1, 0, 0, true, "NCHW", null, null, null), flat(4),
        api.createScale(Arrays.asList(1, 4)), api.createLayerNormalization(4), api.createMaxout(4, 3, 2, true, null, null, null, null),
        linear(3, 3).setName("same"), linear(3, 3).setName("same"));
  }

  static void load(String[] job) {
    AbstractModule model = job[1].matches(".*\\.\\d+") ? api.loadBigDL(job[1]) : api.loadBigDLModule(job[1], job[2].equals("-") ? null : job[2]);
    String before = output(model, job[0]);
    Table state = job[3].equals("-") ? null : T.load(job[3]);
    if (!job[4].equals("-")) state = api.loadOptimMethod(job[4]).state();
    int next = state == null ? 1 : (Integer) state.apply("neval"), epoch = state == null ? 1 : (Integer) state.apply("epoch");
    Optimizer trainer = trainer(model, job[0], api.createSGD(0.1, 0, 0, 0, 0, false, api.createDefault(), null, null), next + 1);
    // Here BigDL 2.4.0 fails to train on from the LSTM's Java snapshot, also from the one that it wrote itself.
    boolean trains = !(job[0].startsWith("t") && job[1].matches(".*\\.\\d+"));
    if (trains) (state == null ? trainer : trainer.setState(state)).optimize();
    System.out.println("RESULT {\"neval\": " + next + ", \"epoch\": " + epoch + ", \"output\": " + before + ", \"trained\": " + (trains ? output(model, job[0]) : "null") + "}");
  }

  public static void main(String[] arguments) throws Exception {
    Engine.init();
    if (arguments[0].equals("make")) make(arguments[1]);
    else for (int i = 1; i < arguments.length; i++) load(arguments[i].split(","));
    System.exit(0);
  }
}
