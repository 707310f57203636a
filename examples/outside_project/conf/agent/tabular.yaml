_target_: corridor.Tabular
rate: 0.01
