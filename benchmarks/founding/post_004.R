# A small convolutional network on 27 images, on Keras 2 from R. Its layers are inferred from the
# log's chunk sizes. On a GeForce GTX 650 2GB it was refused 126.62 MiB, with four chunks of
# 276.13 MiB in use.
tf <- reticulate::import("tensorflow")
keras <- tf$keras
# TensorFlow 1's graph mode, and the SGD of that time, which takes several operations for an update.
tf$compat$v1$disable_eager_execution()
SGD <- reticulate::import("keras.src.optimizers.optimizer_v1")$SGD
layers <- keras$layers

train <- array(runif(27 * 200 * 200 * 3), c(27, 200, 200, 3))
test <- array(runif(6 * 200 * 200 * 3), c(6, 200, 200, 3))
trainLabels <- keras$utils$to_categorical(rep(0:2, 9))
testLabels <- keras$utils$to_categorical(rep(0:2, 2))

model <- keras$Sequential()
model$add(keras$Input(c(200L, 200L, 3L)))
for (filters in c(32L, 64L)) {
  model$add(layers$Conv2D(filters, 3L, activation = "relu"))
  model$add(layers$Conv2D(filters, 3L, activation = "relu"))
  model$add(layers$MaxPooling2D())
  model$add(layers$Dropout(0.25))
}
model$add(layers$Flatten())
model$add(layers$Dense(512L, activation = "relu"))
model$add(layers$Dense(3L, activation = "softmax"))
model$compile(
  SGD(0.01, momentum = 0.9, nesterov = TRUE),
  "categorical_crossentropy",
  metrics = list("accuracy")
)
history <- model$fit(
  train, trainLabels,
  epochs = 60L, batch_size = 32L, validation_data = reticulate::tuple(test, testLabels)
)
