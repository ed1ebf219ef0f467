module foreword

go 1.21
